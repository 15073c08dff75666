"""Find the user's Python, and decide which of its frameworks the sessions borrow."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

# Import names, with the oldest release that the packages support.
OLDEST = {
    "torch": (2, 9),
    "triton": (3, 5),
    "jax": (0, 8),
    "jaxlib": (0, 8),
    "onnxruntime": (1, 20),
}
OLDEST_PYTHON = (3, 11)
USE_CPU_BUILDS = "To use private CPU builds instead, set LANEWISE_CPU=1."

# gfx908, gfx90a, gfx94x and gfx95x, as the kernel driver numbers them.
_INSTINCT = re.compile(r"^gfx_target_version 90(008|010|[45]\d\d)$", re.MULTILINE)


class SetupError(Exception):
    """The environment cannot be prepared; the message says what to do."""


@dataclass(frozen=True)
class Framework:
    origin: str
    version: str | None  # None where no distribution bears the import name.
    hip: str | None


@dataclass(frozen=True)
class Interpreter:
    python: str
    version: tuple[int, ...]
    scripts: str
    sites: list[str]
    frameworks: dict[str, Framework]


def probe(python: str | Path) -> Interpreter:
    command = [str(python), str(Path(__file__).with_name("probe.py")), *OLDEST]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise SetupError(f"Cannot run {python}: {error.strerror}.") from error
    try:
        report = json.loads(result.stdout.splitlines()[-1])  # Start-up hooks may print first.
    except (IndexError, ValueError) as error:
        raise SetupError(f"{python} is not a working Python 3.\n{result.stderr}") from error
    frameworks = {name: Framework(**facts) for name, facts in report["frameworks"].items()}
    return Interpreter(**report | {"version": tuple(report["version"]), "frameworks": frameworks})


def users_python() -> str:
    """The Python that the user works in, which is rarely the one that runs nox."""
    if chosen := os.environ.get("LANEWISE_PYTHON"):
        return chosen
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if (prefix := os.environ.get(variable)) and Path(prefix, "bin/python").exists():
            return str(Path(prefix, "bin/python"))
    return "python3"


def rocm_sign(root: Path = Path("/")) -> str | None:
    """What shows that this is a ROCm machine. /dev/kfd does not: any Ryzen laptop has it."""
    if tool := shutil.which("rocminfo"):
        return tool
    if (home := Path(os.environ.get("ROCM_PATH") or root / "opt/rocm")).is_dir():
        return str(home)
    if (root / "dev/kfd").exists():
        for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
            try:
                if _INSTINCT.search(node.read_text()):
                    return "an Instinct GPU"
            except OSError:  # A scheduler hides the GPUs of other jobs.
                continue
    return None


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def lender(python: str) -> Interpreter:
    """`python` with the frameworks that may be borrowed from it, or an error if it will not do."""
    user = probe(python)
    if user.version < OLDEST_PYTHON:
        raise SetupError(
            f"{user.python} is Python {dotted(user.version)}, and the nox sessions need "
            f"{dotted(OLDEST_PYTHON)} or later. Activate one, or name it in LANEWISE_PYTHON."
        )
    if os.environ.get("LANEWISE_CPU") == "1":
        return replace(user, frameworks={})
    _require_rocm_torch(user)
    for name, framework in user.frameworks.items():
        release = tuple(map(int, re.findall(r"\d+", framework.version or "")[:2]))
        if release and release < OLDEST[name]:
            raise SetupError(
                f"{user.python} has {name} {framework.version}, and Lanewise needs "
                f"{dotted(OLDEST[name])} or later. Upgrade it there.\n{USE_CPU_BUILDS}"
            )
    return user


def _require_rocm_torch(user: Interpreter) -> None:
    torch = user.frameworks.get("torch")
    if (torch and torch.hip) or not (sign := rocm_sign()):
        return
    has = f"torch {torch.version}, which is not a ROCm build" if torch else "no torch"
    raise SetupError(
        f"This is a ROCm machine (found {sign}), but {user.python} has {has}.\n"
        "Activate an environment that has one, or install the build for your ROCm release:\n"
        "    pip install torch --index-url https://download.pytorch.org/whl/rocmX.Y\n"
        f"(https://pytorch.org/get-started/locally/ lists the releases.)\n{USE_CPU_BUILDS}"
    )
