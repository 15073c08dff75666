"""Install any commit's packages in an environment that borrows everything else from this one."""

import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import ROOT
from benchmarks.commands.git import git

CACHE = ROOT / ".asv" / "builds"

_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet")
# Nothing is fetched, so no framework can be replaced.
_OFFLINE = ("--no-deps", "--no-index")
_BUILD_TOOLS = ("nanobind", "jaxlib")
_WHEELS_KEPT = 60


class BuildError(Exception):
    """A commit's package does not build."""


@contextmanager
def installed(commit: str) -> Iterator[str]:
    """An interpreter that imports this commit's packages, and no other copy of them."""
    wheels = [str(_wheel(commit, package)) for package in _packages(commit)]
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        python = str(Path(folder, "bin", "python"))
        if wheels:
            install = ("install", *_OFFLINE, "--ignore-installed", *wheels)
            _run(*_PIP, "--python", python, *install, what=f"{commit[:8]} does not install")
        _borrow(Path(sysconfig.get_path("purelib", "venv", {"base": folder})))
        yield python


def declared_rows(commit: str, python: str) -> list[list[str]]:
    """The fields of each line that the commit's own ``benchmarks --list`` prints."""
    with _checkout(commit) as source:
        if not (source / "benchmarks" / "__main__.py").exists():
            return []
        command = (python, "-E", "-m", "benchmarks", "--list")
        listing = _run(*command, folder=source, what=f"{commit[:8]} cannot list its benchmarks")
    return [line.split("\t") for line in listing.splitlines()]


def _borrow(site_packages: Path) -> None:
    # Plain paths, so that the hooks of editable installs in them do not run.
    paths = [path for path in sys.path if path and Path(path) != ROOT]
    (site_packages / "borrowed.pth").write_text("\n".join(paths) + "\n")
    for package in ROOT.glob("packages/*/src/*/__init__.py"):
        name = package.parent.name
        if not (site_packages / name).exists():
            (site_packages / f"{name}.py").write_text(
                f"raise ModuleNotFoundError('this commit has no {name}', name={name!r})\n"
            )


def _packages(commit: str) -> list[str]:
    files = git("ls-tree", "-r", "--name-only", commit, "packages").splitlines()
    return [
        str(Path(file).parent) for file in files if Path(file).match("packages/*/pyproject.toml")
    ]


def _wheel(commit: str, package: str) -> Path:
    """Built once for each content of the package's folder."""
    cached = _cache() / "wheels" / git("rev-parse", f"{commit}:{package}")
    with _checkout(commit) as source:
        if not cached.exists():
            print(f"Building {package} at {commit[:8]}", file=sys.stderr)
            cached.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=_cache()) as partial:
                _run(
                    *_PIP,
                    *("wheel", *_OFFLINE, "--no-build-isolation", f"--wheel-dir={partial}/wheel"),
                    # Kept, so that only the C++ files that differ are compiled again.
                    f"--config-settings=build-dir={_cache() / 'objects' / package}",
                    str(source / package),
                    what=f"{package} does not build at {commit[:8]}",
                )
                Path(partial, "wheel").rename(cached)
        os.utime(cached)
        for unused in sorted(cached.parent.iterdir(), key=os.path.getmtime)[:-_WHEELS_KEPT]:
            shutil.rmtree(unused)
    return next(cached.glob("*.whl"))


def _cache() -> Path:
    """Whatever else goes into a build is part of the folder's name."""
    tools = [
        distribution.version
        for name in _BUILD_TOOLS
        for distribution in importlib.metadata.distributions(name=name)
    ]
    flags = [os.environ.get(name) for name in ("CXX", "CXXFLAGS", "CMAKE_ARGS")]
    digest = hashlib.sha256(repr((sys.version, str(ROOT), tools, flags)).encode()).hexdigest()
    return CACHE / digest[:8]


@contextmanager
def _checkout(commit: str) -> Iterator[Path]:
    """One folder serves every commit, since git touches only the files that differ."""
    source = _cache() / "source"
    source.mkdir(parents=True, exist_ok=True)
    with (_cache() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        git("init", "--quiet", folder=source)
        # Under our lock, this can only have been left by a run that was killed.
        (source / ".git" / "index.lock").unlink(missing_ok=True)
        objects = git("rev-parse", "--path-format=absolute", "--git-path", "objects")
        (source / ".git" / "objects" / "info" / "alternates").write_text(objects + "\n")
        git("read-tree", "--reset", "-u", commit, folder=source)
        git("clean", "-dfxq", folder=source)
        yield source


def _run(*command: str, what: str, folder: Path = ROOT) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        last_lines = (done.stdout + done.stderr).strip().splitlines()[-25:]
        raise BuildError("\n".join([f"{what}:", *last_lines]))
    return done.stdout
