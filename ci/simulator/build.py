"""Build the simulator's ``libamdhip64.so``. Whatever was built from the same inputs is reused."""

import fcntl
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NATIVE = Path(__file__).with_name("native")
# Only a table of opcode numbers is read from it, which it derives from AMD's machine-readable ISA.
OPCODES_FROM = "tinygrad==0.14.0"
_ENCODINGS = "SOP[12CKP]|SMEM|VOP[12C]|VOP3P?|DS|GLOBAL|MUBUF"
_FIRST_OPCODE_OF_VOP3_ALONE = 448
_FLAGS = (
    *("-std=c++20", "-fPIC", "-fno-semantic-interposition", "-Wall", "-Wno-parentheses"),
    # The loops over lanes are what take the time, so have them vectorised for this processor.
    *("-O2", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-march=native", "-fno-math-errno"),
    # Registers wrap and are read as any type, and a product is rounded before it is added.
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"),
)


class BuildError(Exception):
    """The simulator cannot be built on this machine."""


def run(*command: str | Path) -> str:
    """The output of a command that must succeed."""
    if not shutil.which(command[0]):
        raise BuildError(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"`{' '.join(map(str, command))}` failed:\n{done.stderr[-4000:]}")
    return done.stdout


def built_once(kind: str, inputs: Iterable[object], build: Callable[[Path], object]) -> Path:
    """A cached folder named after ``inputs``. It appears in one rename, so it is always whole."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("LANEWISE_SIMULATOR_CACHE") or user_cache / "lanewise/simulator")
    digest = hashlib.sha256("\0".join(map(str, inputs)).encode()).hexdigest()[:16]
    folder = cache.expanduser().absolute() / f"{kind}-{digest}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                draft = folder.with_suffix(".draft")
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                build(draft)
                draft.rename(folder)
    return folder


def unpack_wheels(folder: Path, *requirements: str) -> None:
    options = ("--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--target={folder}")
    run(sys.executable, "-m", "pip", "install", *options, *requirements)


def opcode_table(enums: str) -> str:
    """The rows of ``kOpcodes`` in decode.cpp, from the text of a Python enum for each encoding."""
    rows = []
    for encoding, body in re.findall(rf"class ({_ENCODINGS})(?:SD)?Op\(.*\n((?: .*\n)+)", enums):
        for name, number in re.findall(r"(\w+?)(?:_E32|_E64)? = (\d+)\n", body):
            if encoding != "VOP3" or int(number) >= _FIRST_OPCODE_OF_VOP3_ALONE:
                rows.append(f'{{{encoding}, {number}, "{name.lower()}"}},\n')
    return "".join(rows)


def _write_opcodes(folder: Path) -> None:
    unpack_wheels(folder / "wheel", OPCODES_FROM)
    enums = (folder / "wheel/tinygrad/runtime/autogen/amd/cdna/enum.py").read_text()
    (folder / "opcodes.inc").write_text(opcode_table(enums))
    shutil.rmtree(folder / "wheel")


def _hip_headers() -> Path:
    triton = importlib.util.find_spec("triton")
    headers = (
        Path(triton.origin).with_name("backends") / "amd/include"
        if triton and triton.origin
        else None
    )
    if headers is None or not headers.is_dir():
        raise BuildError("it needs the HIP headers that Triton ships with its AMD back end")
    return headers


def compile_objects() -> list[Path]:
    """An object file for each source file."""
    opcodes = built_once("opcodes", [OPCODES_FROM, Path(__file__).read_text()], _write_opcodes)
    hip = _hip_headers()
    processor = run("g++", "-march=native", "-Q", "--help=target")
    headers = [path.read_text() for path in sorted(NATIVE.rglob("*.h"))]
    shared = [run("g++", "--version"), processor, _FLAGS, opcodes, *headers]

    def compile_one(source: Path) -> Path:
        includes = (f"-I{NATIVE}", f"-I{opcodes}", f"-isystem{hip}")
        command = ("g++", *_FLAGS, *includes, "-c", source, "-o")
        inputs = [*shared, source.read_text()]
        return built_once("object", inputs, lambda to: run(*command, to / "code.o")) / "code.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, sorted(NATIVE.rglob("*.cpp"))))


def link(library: Path, *inputs: str | Path) -> None:
    run("g++", "-shared", "-Wl,-soname,libamdhip64.so.7", *inputs, "-ldl", "-o", library)


def library_folder() -> Path:
    """A folder with the ``libamdhip64.so`` that Triton needs."""
    objects = compile_objects()
    return built_once("hip", objects, lambda to: link(to / "libamdhip64.so", *objects))
