"""Through the real MIOpen's database code, and the real launchers."""

import importlib.util
import os
import shlex
import shutil
import sys
from pathlib import Path

import miopen_kit as kit
import pytest
from miopen_kit import CACHE, CLI, DB, launched, run, start

from ci import rocm
from lanewise_miopen import merge
from lanewise_miopen.disk.layout import Folder
from lanewise_miopen.disk.locks import miopen_lock_paths

pytestmark = pytest.mark.rocm

SOURCE = Path(rocm.__file__).with_name("miopen_driver.cpp")
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="session")
def driver(rocm_stack):
    return rocm_stack.command([rocm_stack.compile(SOURCE, link=["MIOpen"])])


@pytest.fixture(scope="session")
def in_process(rocm_stack):
    """A Python that can load MIOpen, and code that gives it ``miopen(*steps)``."""
    library = rocm_stack.compile(SOURCE, link=["MIOpen"], shared=True)
    return rocm_stack.python(), (
        "import ctypes\n"
        "def miopen(*steps):\n"
        "    words = (ctypes.c_char_p * len(steps))(*(str(step).encode() for step in steps))\n"
        f"    assert ctypes.CDLL({str(library)!r}).drive(len(steps), words) == 0\n"
    )


def answers(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    assert "lanewise-miopen:" not in done.stderr
    return done.stdout.split()


def pointed_at(folder):
    return {**os.environ, DB: str(folder), CACHE: str(folder)}


def work(*tags):
    return [word for tag in tags for word in ("find", tag, 5, "compile", tag, 4)]


def test_we_agree_with_miopen_on_folders_and_locks(driver, home, monkeypatch):
    monkeypatch.setenv(DB, "~/db/")
    _, _, lock = answers(*driver, "find", "a", 1, "paths")[1:]
    (name,) = Folder(str(home / "db")).databases()
    assert lock in miopen_lock_paths(Folder(f"{home}/db/"), name)


def test_isolation_is_invisible_in_the_default_folders(driver, tmp_path):
    assert answers(*driver, *work("plain")) == ["5", "4"]
    locks = set((tmp_path / "tmp").glob("miopen-lockfiles/*"))
    assert answers(*CLI, "run", "--", *driver, *work("plain", "ours")) == ["0", "0", "5", "4"]
    assert answers(*driver, *work("plain", "ours")) == ["0"] * 4
    assert set((tmp_path / "tmp").glob("miopen-lockfiles/*")) == locks


def test_miopen_finds_a_default_store_that_we_began(driver):
    assert answers(*CLI, "run", "--", *driver, *work("a")) == ["5", "4"]
    assert answers(*driver, *work("a")) == ["0", "0"]


def test_tuning_and_cleaning_in_overlapping_runs(driver, store):
    answers(*launched(store, *driver, "tune", "k", "A", "1", "tune", "k", "B", "1"))
    slow = start(*launched(store, *driver, "tune", "k", "C", "x<1,s:2>", "wait"))
    slow.stdout.readline()
    answers(*launched(store, *driver, "clean", "k", "B", "tune", "k", "A", "2"))
    assert slow.communicate("\n")[1] == ""
    assert answers(*driver, "get", "perf", "k", env=pointed_at(store)) == ["A:2;C:x<1,s:2>"]


def test_a_running_miopen_sees_a_merge(driver, tmp_path, store):
    answers(*driver, *work("merged"), env=pointed_at(tmp_path / "w"))
    live = start(*driver, *work("live"), "wait", *work("live", "merged"), env=pointed_at(store))
    assert [live.stdout.readline() for _ in range(3)][-1] == "waiting\n"
    merge(tmp_path / "w", store)
    assert live.communicate("\n")[0].split() == ["0"] * 4


def test_merging_while_miopen_writes_loses_neither_side(driver, tmp_path, store):
    answers(*driver, *work("first"), env=pointed_at(store))
    (name,) = (path.name for path in store.glob("*.ufdb.txt"))
    merges, runs = 0, []
    while merges < 12:  # The scheduler decides how many fit beside one run of MIOpen.
        runs.append(["find", f"live{len(runs)}", 600, "compile", f"live{len(runs)}", 60])
        live = start(*driver, *runs[-1], env=pointed_at(store))
        while live.poll() is None:
            source = kit.put(tmp_path / str(merges), kit.record(merges), name)
            merge(kit.put_kernels(source, str(merges)), store)
            merges += 1
        assert live.communicate()[0].split() == ["600", "60"]
    assert len((store / name).read_text().splitlines()) == 5 + 600 * len(runs) + merges
    assert len(kit.kernels(store)) == 4 + 60 * len(runs) + merges
    for steps in runs:
        assert answers(*driver, *steps, env=pointed_at(store)) == ["0", "0"]


def test_a_killed_miopen_is_merged_by_the_next_run(driver, store):
    process = start(*launched(store, *driver, *work("a"), "wait"), start_new_session=True)
    assert [process.stdout.readline() for _ in range(3)][-1] == "waiting\n"
    os.killpg(process.pid, 9)
    process.communicate()
    run("flock", *kit.worker_folders(), "true")
    assert answers(*launched(store, *driver, *work("a"))) == ["0", "0"]


def test_miopens_last_write_counts_whatever_its_time(driver, store):
    merged = f'until grep -qs . "${DB}"/../seed/*.ufdb.txt; do sleep 0.02; done'
    one_tick = f'find "${DB}/.." -type f -exec touch -d 2020-01-01 {{}} +'
    script = f'"$@" find a 5 compile a 4; {merged}; "$@" find b 5 compile b 4; {one_tick}'
    answers(*CLI, "run", "--store", store, "--merge-every", 0.05, "sh", "-c", script, "sh", *driver)
    assert answers(*driver, *work("a", "b"), env=pointed_at(store)) == ["0"] * 4


def test_miopens_own_mode_of_0777_does_not_reach_the_store(driver, store):
    os.umask(0o077)
    answers(*driver, *work("plain"), env=pointed_at(store))
    assert {path.stat().st_mode & 0o777 for path in store.glob("*.ufdb.txt")} == {0o777}
    answers(*launched(store, *driver, *work("a"), "tune", "k", "A", "1"))
    assert [path for path in store.rglob("*") if path.stat().st_mode & 0o077] == []
    assert answers(*driver, *work("plain", "a"), env=pointed_at(store)) == ["0"] * 4


def test_miopens_own_sqlite_perf_schema(driver, tmp_path, store):
    for height in (7, 8):
        answers(*driver, "sqlite-perf", env=pointed_at(tmp_path / str(height)))
        path = tmp_path / str(height) / kit.PERF_SQLITE
        columns = len(kit.sql(path, "PRAGMA table_info(config)"))
        kit.sql(path, f"INSERT INTO config VALUES (1{f', {height}' * (columns - 1)})")
        kit.sql(path, f"INSERT INTO perf_db VALUES (1, 'A', 1, 'for {height}')")
    merge([tmp_path / "7", tmp_path / "8"], store)
    assert run(*driver, "sqlite-perf", env=pointed_at(store)).stderr == ""
    assert kit.tunings(store) == {(7, "A"): "for 7", (8, "A"): "for 8"}


def test_xdist_workers_write_through_miopen(driver, in_process, tmp_path, store):
    interpreter, prelude = in_process
    conftest = (
        f"{prelude}import os\n"
        "if worker := os.environ.get('PYTEST_XDIST_WORKER'):\n"
        "    miopen('find', worker, 5, 'compile', worker, 4)"
    )
    files = {"conftest": conftest, "test_it": "def test_it(): pass"}
    options = ["-n3", "--miopen-store", store]
    done = kit.run_pytest(tmp_path / "suite", *options, interpreter=interpreter, **files)
    assert "3 workers: 15 records added, 0 updated, 0 removed; 12 kernels added" in done.stdout
    assert answers(*driver, *work("gw0", "gw1", "gw2"), env=pointed_at(store)) == ["0"] * 6
    assert not kit.worker_folders()


@pytest.mark.parametrize("late", [False, True])
def test_isolate(driver, in_process, store, late):
    interpreter, prelude = in_process
    lines = [
        f"import lanewise_miopen; lanewise_miopen.isolate({str(store)!r})",
        f"miopen(*{work('a')})",
    ]
    done = run(interpreter, "-c", prelude + "\n".join(lines[::-1] if late else lines))
    assert (done.returncode, "LateIsolationWarning" in done.stderr) == (0, late)
    misses = answers(*driver, *work("a"), env=pointed_at(store))
    assert misses == (["5", "4"] if late else ["0", "0"])


def torchrun():
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    # A file for the rendezvous, since torch's TCP store would listen on every interface.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=test"]
    rendezvous += [f"--rdzv-endpoint={os.environ['TMPDIR']}/rendezvous", "--local-addr=127.0.0.1"]
    module = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable, "-m"]
    module += ["torch.distributed.run", "--nproc-per-node=3"]
    return "RANK", [*module, *rendezvous, "--no-python"]


def mpirun():
    if not shutil.which("mpirun") or "Open MPI" not in run("mpirun", "--version").stdout:
        pytest.skip("needs Open MPI's mpirun")
    loopback = ["--host", "127.0.0.1:3", "--mca", "oob_tcp_if_include", "lo"]
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", *loopback, "-n", "3"]
    # Open MPI advertises only loopback but binds every interface, so leave it no other if we may.
    private_network = ["unshare", "--map-current-user", "--keep-caps", "--net", sys.executable]
    private_network += ["-c", RAISE_LOOPBACK]
    if shutil.which("unshare") and run(*private_network, "true").returncode == 0:
        command = private_network + command
    return "OMPI_COMM_WORLD_RANK", command


@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_one_cache_per_rank(driver, tmp_path, store, launcher, monkeypatch):
    monkeypatch.setenv("PYTORCH_TUNABLEOP_FILENAME", str(tmp_path / "results.csv"))
    rank, command = launcher()
    tune = shlex.join(kit.python(f"kit.tune(os.environ[{rank!r}], rewrites=True)"))
    script = f'echo ${DB} > "$0/folder${rank}"; {tune}; exec "$@" find ${rank} 5 compile ${rank} 4'
    answers(*command, *launched(store, "sh", "-c", script, tmp_path, *driver))
    assert len({path.read_text() for path in tmp_path.glob("folder*")}) == 3
    assert kit.tune(*"012") == []
    assert answers(*driver, *work(0, 1, 2), env=pointed_at(store)) == ["0"] * 6
    assert not kit.worker_folders()


@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_ranks_merge_when_their_launcher_is_told_to_stop(driver, store, launcher):
    rank, command = launcher()
    script = f'"$@" find ${rank} 5 compile ${rank} 4 >/dev/null; echo ready; exec sleep 600'
    process = start(*command, *launched(store, "sh", "-c", script, "sh", *driver))
    try:
        assert [process.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
    finally:
        process.terminate()
        process.communicate()
    # mpirun allows little time before SIGKILL, and what that cuts off falls to the next run.
    check = launched(store, *driver) if launcher is mpirun else driver
    assert answers(*check, *work(0, 1, 2), env=pointed_at(store)) == ["0"] * 6


def test_a_full_scratch_disk_loses_no_record(driver, tmp_path, store):
    """MIOpen rewrites its database on a small tmpfs, where the new copy does not fit."""
    private = ["unshare", "--map-root-user", "--mount"]
    if run(*private, "mount", "-t", "tmpfs", "none", tmp_path).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    answers(*driver, "tune", "0x64", "A", "1", env=pointed_at(store))
    (file,) = store.glob("*.udb.txt")
    file.write_text(before := "".join(f"{n}x64=A:{'1,' * 20}1\n" for n in range(2000)))
    (disk := tmp_path / "disk").mkdir()
    size = len(before) * 28 // 10 + 12288  # the copy, its seed, and most of a third
    mount = f'mount -t tmpfs -o size={size} none "$0"; LANEWISE_MIOPEN_SCRATCH="$0" exec "$@"'
    steps = ["tune", "5x64", "B", "2", "tune", "9999x64", "A", "1"]
    done = run(*private, "sh", "-c", mount, disk, *launched(store, *driver, *steps))
    assert (done.returncode, "skipped" in done.stderr) == (0, True), done.stderr
    after = file.read_text().replace("B:2;", "").replace(";B:2", "")
    assert after.removesuffix("9999x64=A:1\n") == before


def test_merging_beside_the_miopen_of_an_isolated_process(driver, in_process, store):
    """MIOpen keeps its kernel cache open, and must go on writing to it after each merge."""
    interpreter, prelude = in_process
    isolate = f"import lanewise_miopen; lanewise_miopen.isolate({str(store)!r}, merge_every=0.05)\n"
    steps = "".join(f"miopen(*{work(tag)}); input()\n" for tag in "ab")
    process = start(interpreter, "-c", prelude + isolate + steps, start_new_session=True)
    try:
        for number in (4, 8):
            kit.wait_for(lambda number=number: len(kit.kernels_so_far(store)) == number)
            kit.wait_for(
                lambda n=number: (
                    sum(len(f.read_text().split()) for f in store.glob("*.ufdb.txt")) > n
                )
            )
            if number == 4:
                print(file=process.stdin, flush=True)
    finally:
        os.killpg(process.pid, 9)
        process.communicate()
    assert answers(*driver, *work("a", "b"), env=pointed_at(store)) == ["0"] * 4
