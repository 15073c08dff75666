"""The test stack: what is a skip and what is red, and that a broken run leaves no half stack."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ci import rocm
from ci.rocm import __main__ as entry
from ci.rocm import debian, discovery

needs_dpkg = pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="needs dpkg-deb")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache, on a machine with no ROCm of its own."""
    monkeypatch.setenv(debian.CACHE_VARIABLE, str(tmp_path / "a cache"))
    monkeypatch.setattr(discovery, "HEADER", "rocblas/absent.h")
    monkeypatch.setattr(sys, "argv", ["ci.rocm"])
    return tmp_path / "a cache"


def package(folder, name, *files):
    tree = folder / name
    for file in ("DEBIAN/control", *files):
        (tree / file).parent.mkdir(parents=True, exist_ok=True, mode=0o755)
        fields = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
        (tree / file).write_text(fields)
    archive = folder / f"{name}_1%3a6.4_all.deb"
    subprocess.run(["dpkg-deb", "-b", tree, archive], check=True, capture_output=True)
    return archive


def test_asking_never_downloads(cache):
    assert rocm.find() is None
    sys.argv.append("--no-download")
    assert entry.main() == 77
    assert not cache.exists()


def test_a_mirror_that_does_not_deliver_is_a_loud_skip(cache, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv(debian.MIRROR_VARIABLE, (tmp_path / "no-mirror").as_uri())
    assert entry.main() == 77
    assert "SKIPPED" in capsys.readouterr().err
    assert rocm.find() is None


@pytest.mark.parametrize(
    "output",
    [
        "E: Failed to fetch x Hash Sum mismatch",
        "W: NO_PUBKEY 1234\nE: Failed to fetch x",
        "E: Failed to fetch x Error writing to file - write (28: No space left on device)",
        "E: Unable to correct problems, you have held broken packages.",
    ],
)
def test_other_failures_of_apt_are_red(output):
    assert isinstance(debian.classify_failure(output), rocm.StackError)


def test_packages_are_found_by_pattern_and_drift_is_named():
    offered = ["libmiopen9", "libmiopen10", "libmiopen10-tests"]
    assert debian.newest_match("libmiopen[0-9]+", offered) == "libmiopen10"
    with pytest.raises(rocm.StackError, match="no package like librocblas-dev"):
        debian.newest_match("librocblas-dev", offered)


@needs_dpkg
def test_a_broken_run_leaves_no_stack_and_concurrent_runs_download_once(
    cache, monkeypatch, tmp_path, capsys
):
    good = package(tmp_path, "librocblas4", "usr/lib/librocblas.so.4", "usr/lib/kernels.co")
    huge = package(tmp_path, "libhipblaslt1", "usr/lib/libhipblaslt.so.1")
    torn = tmp_path / "libmiopen1_1_all.deb"
    torn.write_bytes(good.read_bytes()[:200])
    downloads = [[good, huge], [good, torn]]
    monkeypatch.setattr(debian, "download", lambda _: downloads.pop())
    with pytest.raises(rocm.StackError, match="cannot unpack libmiopen1"):
        debian.install()
    assert rocm.find() is None

    with ThreadPoolExecutor(4) as pool:
        (root,) = set(pool.map(lambda _: debian.install(), range(4)))
    assert [path.name for path in (root / "usr/lib").iterdir()] == ["librocblas.so.4"]
    assert debian.package_versions(root) == {"librocblas4": "1:6.4"}
    assert {path.name for path in cache.iterdir()} == {root.name, f"{root.name}.lock"}
    assert entry.main() == 1
    assert "has no rocblas/absent.h" in capsys.readouterr().err


def test_the_machines_own_libraries_are_used_only_where_they_serve(cache, monkeypatch, tmp_path):
    """Empty libraries with the right names and symbols stand in for an installed ROCm."""

    def install(prefix, symbols):
        (prefix / "include/rocblas").mkdir(parents=True)
        (prefix / "include" / discovery.HEADER).touch()
        (prefix / "lib").mkdir()
        source = "".join(f"void {symbol}(void) {{}}" for symbol in symbols)
        command = ["gcc", "-shared", "-xc", "-", "-o", prefix / "lib/all"]
        subprocess.run(command, input=source, text=True, check=True)
        for name in discovery.SYMBOLS:
            (prefix / f"lib/lib{name}.so.9").symlink_to("all")
        monkeypatch.setenv("ROCM_PATH", str(prefix))

    install(tmp_path / "hidden", [*discovery.SYMBOLS.values()][:-1])
    assert rocm.find() is None
    install(tmp_path / "whole", discovery.SYMBOLS.values())
    assert rocm.ensure().library("rocblas") == tmp_path / "whole/lib/librocblas.so.9"
    assert_children_load_rocblas(rocm.ensure())


@pytest.mark.rocm
def test_children_of_the_stacks_python_use_the_stack_too(rocm_stack):
    assert_children_load_rocblas(rocm_stack)


def assert_children_load_rocblas(stack):
    child = (
        f"import ctypes, pytest; ctypes.CDLL({stack.library('rocblas').name!r}); print('loaded')"
    )
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    done = subprocess.run([stack.python(), "-c", parent], capture_output=True, text=True)
    assert done.stdout == "loaded\n", done.stderr


@pytest.mark.rocm
def test_the_stand_in_has_the_symbol_versions_of_the_real_hip(rocm_stack):
    def exported(library):
        listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
        return {line.split()[-1] for line in listing.splitlines() if "@" in line}

    ours = exported(rocm_stack.hip_stand_in()) - exported(rocm_stack.library("amdhip64"))
    assert ours - {"hipStreamGetId@@hip_4.2"} == {"hipStandInCount@@hip_4.2"}  # that is HIP 7.1's
