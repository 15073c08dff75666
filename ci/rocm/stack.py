"""A set of real ROCm libraries, and the means to build and run programs against it."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ci.rocm import debian
from ci.rocm.errors import StackError

LIBRARIES = ("amdhip64", "rocblas", "MIOpen", "migraphx_c")
Word = str | Path


@dataclass(frozen=True)
class Stack:
    origin: str
    root: Path
    include: Path
    library_folders: tuple[Path, ...]
    # Debian sid's libraries need sid's C library, and so its loader. None for the machine's own.
    loader: Path | None = None

    def library(self, name: str) -> Path:
        """The file ``libNAME.so.N``, whatever N is today."""
        soname = re.compile(rf"lib{re.escape(name)}\.so\.(\d+)")
        for folder in self.library_folders:
            found = {int(m[1]): p for p in folder.glob("lib*") if (m := soname.fullmatch(p.name))}
            if found:
                return found[max(found)]
        raise StackError(f"{self.origin} has no lib{name}.so.N under {self.root}")

    def versions(self) -> dict[str, str]:
        """Each library's file name and, for Debian's, its package version."""
        packages = debian.package_versions(self.root) if self.loader else {}
        versions = {}
        for name in LIBRARIES:
            package = re.compile(rf"lib{name.lower().replace('_', '-')}-?\d+")
            notes = [f"({p} {version})" for p, version in packages.items() if package.fullmatch(p)]
            versions[name] = " ".join([self.library(name).resolve().name, *notes])
        return versions

    def command(self, argv: Sequence[Word], library_path: Sequence[Path] = ()) -> list[str]:
        """``argv`` (an ELF program) set to use this stack, with ``library_path`` searched first."""
        program = shutil.which(str(argv[0]))
        if program is None:
            raise StackError(f"cannot run {argv[0]}: no such program")
        search = os.pathsep.join(map(str, (*library_path, *self.library_folders)))
        arguments = [program, *map(str, argv[1:])]
        if self.loader is None:
            return ["env", f"LD_LIBRARY_PATH={search}", *arguments]
        return [str(self.loader), "--library-path", search, *arguments]

    def run(
        self, argv: Sequence[Word], library_path: Sequence[Path] = (), **options: Any
    ) -> subprocess.CompletedProcess[str]:
        options = {"capture_output": True, "text": True, **options}
        return subprocess.run(self.command(argv, library_path), **options)

    def python(self, library_path: Sequence[Path] = (), executable: Word = sys.executable) -> Path:
        """A Python that uses this stack, as do the children it starts through ``sys.executable``.

        It is a script in a twin of ``executable``'s virtual environment, since Python finds its
        packages from the name it was started by.
        """
        environment = Path(executable).absolute().parents[1]
        config = environment / "pyvenv.cfg"
        real = Path(executable).resolve()
        *launcher, program = self.command([real], library_path)
        if self.loader is None:
            line = f'export {shlex.quote(launcher[1])}; exec -a "$0" {shlex.quote(program)}'
        else:
            line = f'exec {shlex.join(launcher)} --argv0 "$0" {shlex.quote(program)}'
        plain = f"home = {real.parent}\ninclude-system-site-packages = true\n"
        settings = config.read_text() if config.exists() else plain

        def build(folder: Path) -> None:
            (folder / "pyvenv.cfg").write_text(settings)
            if config.exists():
                (folder / "lib").symlink_to(environment / "lib")
            (folder / "bin").mkdir()
            (folder / "bin/python").write_text(f'#!/bin/bash\n{line} "$@"\n')
            (folder / "bin/python").chmod(0o755)

        return _built_once([line, settings, environment], build) / "bin/python"

    def compile(
        self,
        source: Path,
        *,
        link: Sequence[str] = (),
        shared: bool = False,
        flags: Sequence[Word] = (),
        name: str | None = None,
    ) -> Path:
        """Build one self-contained C or C++ file, unless the same text was built before."""
        compiler = ["gcc", "-std=gnu11"] if source.suffix == ".c" else ["g++", "-std=c++17"]
        if not shutil.which(compiler[0]):
            raise StackError(f"{compiler[0]} is needed to build {source.name}")
        name = name or (f"lib{source.stem}.so" if shared else source.stem)
        libraries = [self.library(library).resolve() for library in link]
        # Searched last, so that the host's C and C++ headers stay with the host's compiler.
        options = ["-O1", "-pthread", "-D__HIP_PLATFORM_AMD__", "-idirafter", self.include]
        options += ["-shared", "-fPIC"] if shared else []
        options += [*libraries, "-Wl,--allow-shlib-undefined", *flags]

        def build(folder: Path) -> None:
            command = [*compiler, source, *options, "-o", folder / name]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
            if done.returncode:
                raise StackError(
                    f"{source.name} does not build against {self.origin} "
                    f"({', '.join(self.versions().values())}):\n{done.stderr[-4000:]}"
                )

        files = [source, *(flag for flag in flags if isinstance(flag, Path) and flag.is_file())]
        contents = [file.read_bytes() for file in files]
        return _built_once([*contents, name, *options, self.versions()], build) / name

    def hip_stand_in(self) -> Path:
        """A stand-in for HIP whose device is host memory; see ``hip_stand_in.cpp``."""
        source = Path(__file__).with_name("hip_stand_in.cpp")
        flags: list[Word] = ["-Xlinker", "--version-script", "-Xlinker", source.with_suffix(".map")]
        # The header is named so that a change to it shows in the cache's key.
        flags += ["-Wl,-soname,libamdhip64.so.7", "-include", source.with_suffix(".h")]
        return self.compile(source, shared=True, flags=flags, name="libamdhip64.so.7")

    def hip_as(self, major: int) -> Path:
        """A folder in which the real HIP answers to another major version's soname."""
        real = self.library("amdhip64")
        return _built_once(
            [real, major], lambda folder: (folder / f"libamdhip64.so.{major}").symlink_to(real)
        )


def _built_once(inputs: Sequence[object], build: Callable[[Path], None]) -> Path:
    """A cached folder named after ``inputs``. It appears in one rename, so racing is harmless."""
    digest = hashlib.sha256("\0".join(map(str, inputs)).encode()).hexdigest()[:20]
    folder = debian.folder().with_name("built") / digest
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            build(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    return folder
