"""Build the library that stands in for torch's CUDA back end, where torch is one that it serves."""

import importlib.util
import re
import runpy
from pathlib import Path

from ci.simulator import build

# It fills in private names, which change from one release to the next.
SERVED_RELEASE = "2.13"
LIBRARY = "libsimulated_cuda.so"

_NATIVE = Path(__file__).with_name("native")
_FLAGS = ("-std=c++20", "-O1", "-fPIC", "-Wall")


class CannotServeError(Exception):
    """The installed torch is not one that the stand-in was written for."""


def served_torch() -> tuple[Path, str]:
    """The folder and the version of the installed torch, found without the cost of importing it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise CannotServeError("torch is not installed")
    folder = Path(spec.origin).parent
    facts = runpy.run_path(str(folder / "version.py"))
    version: str = facts["__version__"]
    has_own_back_end = any(facts.get(kind) for kind in ("cuda", "hip", "xpu"))
    if has_own_back_end or not version.startswith(f"{SERVED_RELEASE}."):
        raise CannotServeError(
            f"it needs the CPU build of torch {SERVED_RELEASE}, and this is torch {version}"
        )
    return folder, version


def operator_table(declarations: str) -> str:
    """The rows of ``kOperators`` in schemas.h, from the text of ``native_functions.yaml``."""
    entries = {
        entry.partition("(")[0]: re.sub("#.*", "", entry)
        for entry in declarations.split("\n- func: ")[1:]
    }

    def has_kernel(entry: str) -> bool:
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return has_kernel(entries[delegate[1]])
        on_cuda = re.search(r"ufunc_inner_loop|^    [\w, ]*\bCUDA\b[\w, ]*:", entry, re.MULTILINE)
        return bool(on_cuda) and "CompositeImplicitAutograd:" not in entry

    return "".join(
        f'{{"{name}", {str("NoCheck" not in entry).lower()}}},\n'
        for name, entry in entries.items()
        if has_kernel(entry) or name == "copy_"
    )


def library_folder() -> Path:
    """A folder for ``PYTHONPATH``, with the library and the metadata of a ROCm build of torch."""
    torch, version = served_torch()
    declarations = torch.with_name("torchgen") / "packaged/ATen/native/native_functions.yaml"
    table = operator_table(declarations.read_text())
    generated = build.built_once(
        "operators", [table], lambda folder: (folder / "operators.inc").write_text(table)
    )
    inputs = version, table, *build.headers_in(_NATIVE)
    # Beside the real libraries, which conda keeps outside the package.
    includes = (torch / "lib/libc10.so").resolve().parents[1] / "include", generated
    code = build.compile_object(_NATIVE / "library.cpp", _FLAGS, includes, inputs)
    hip = build.library_folder() / "libamdhip64.so"

    def link(folder: Path) -> None:
        with_torch = f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"
        build.run("g++", "-shared", code, hip, *with_torch, "-o", folder / LIBRARY)
        # For code that reads the kind of build from the package's version.
        (folder / "torch.dist-info").mkdir()
        metadata = f"Name: torch\nVersion: {version.partition('+')[0]}+rocm7.0\n"
        (folder / "torch.dist-info/METADATA").write_text(metadata)

    return build.built_once("cuda", [code, hip, torch], link)
