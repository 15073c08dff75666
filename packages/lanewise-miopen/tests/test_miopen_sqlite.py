"""Merging the kernel cache and the SQLite perf database."""

import os
import shutil

import miopen_kit as kit
import pytest
from miopen_kit import KERNELS, PERF_SQLITE, kernels, put, put_kernels, put_tunings, sql, tunings

from lanewise_miopen import merge
from lanewise_miopen.databases import kernel_db
from lanewise_miopen.workers.session import Session


def test_kernels_are_united_in_both_layouts(tmp_path, store, monkeypatch):
    monkeypatch.setattr(kernel_db, "_BATCH_BYTES", 1)
    put_kernels(store, "a")
    first = put_kernels(tmp_path / "1", "b", "a", "c")
    put_kernels(tmp_path / "2/3.5.2.", "d", compress=False)
    put(tmp_path / "2", b"object", f"{'f' * 32}/conv.o")
    assert merge([first, tmp_path / "2"], store).kernels == 4
    assert (kernels(store), kernels(store / "3.5.2.")) == ({"a", "b", "c"}, {"d"})
    assert (store / ("f" * 32) / "conv.o").read_bytes() == b"object"


@pytest.mark.parametrize(
    "damage",
    [
        "kernel_hash = 'wrong'",
        "kernel_blob = x'425a6831'",
        "kernel_blob = substr(kernel_blob, 1, length(kernel_blob) - 4)",
        "kernel_blob = 'text'",
        "uncompressed_size = 0",
        "uncompressed_size = 2",
        "uncompressed_size = 1 << 40",
        "kernel_name = CAST(x'ff' AS TEXT)",
    ],
)
def test_a_damaged_kernel_is_reported_and_not_spread(tmp_path, store, damage):
    worker = put_kernels(tmp_path / "w", "bad", "good", size=50)
    sql(worker / KERNELS, f"UPDATE kern_db SET {damage} WHERE kernel_args = 'bad'")
    assert merge(worker, store).skipped == [f"{worker / KERNELS} has 1 damaged kernel"]
    assert kernels(store) == {"good"}


def test_a_valid_kernel_is_kept_and_an_invalid_one_replaced(tmp_path, store):
    put_kernels(store, "valid", "invalid", compress=False)
    sql(store / KERNELS, "UPDATE kern_db SET kernel_hash = '' WHERE kernel_args = 'invalid'")
    merge(put_kernels(tmp_path / "w", "valid", "invalid", compress=False, size=2), store)
    blobs = sql(store / KERNELS, "SELECT kernel_blob FROM kern_db ORDER BY kernel_args")
    assert blobs == [(b"invalidinvalid",), (b"valid",)]


@pytest.mark.parametrize("name", [KERNELS, PERF_SQLITE])
@pytest.mark.parametrize("damaged", ["worker", "store"])
def test_a_file_that_is_no_database(tmp_path, store, name, damaged):
    kit.learn("a", tmp_path / "good")
    kit.learn("b", tmp_path / "worker")
    put(tmp_path / damaged, b"not a database" * 100, name)
    (message,) = merge([tmp_path / "worker", tmp_path / "good"], store).skipped
    assert f"{tmp_path / damaged / name} is damaged" in message
    found = kernels(store) if name == KERNELS else {solver for _, solver in tunings(store)}
    assert found == ({"a", "b"} if damaged == "store" else {"a"})
    assert len(list(store.glob("lanewise-damaged/*.damaged"))) == (damaged == "store")


def test_kernels_outlive_a_destroyed_index(tmp_path, store):
    put_kernels(store, "a", "b")
    [(page,)] = sql(store / KERNELS, "SELECT rootpage FROM sqlite_master WHERE type = 'index'")
    with (store / KERNELS).open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    assert merge(put_kernels(tmp_path / "w", "c"), store).skipped
    assert kernels(store) == {"a", "b", "c"}


def test_an_unknown_layout_in_the_store_is_left_untouched(tmp_path, store):
    sql(store / KERNELS, "CREATE TABLE kern_db (id, something_newer)")
    before = (store / KERNELS).read_bytes()
    kit.learn("a", tmp_path / "w")
    with pytest.raises(OSError, match="left as it is"):
        merge(tmp_path / "w", store)
    assert (store / KERNELS).read_bytes() == before
    assert kit.times(store) == {"a": 1}


def killed_writer(folder):
    put_kernels(folder, "old")
    writer = f"with kit.database({str(folder / KERNELS)!r}) as db:\n"
    kit.run(*kit.python(writer + "    kit.add_kernel(db, 'logged', b'x'); os._exit(0)"))
    assert (folder / f"{KERNELS}-wal").stat().st_size
    return folder


def test_what_a_killed_writer_committed_is_merged_and_seeded(tmp_path, store):
    merge(killed_writer(tmp_path / "w"), store)
    assert kernels(store) == {"old", "logged"}
    session = Session(killed_writer(tmp_path / "other"))
    assert kernels(session.add_worker().own.cache.path) == {"old", "logged"}


def test_beside_a_live_connection(store):
    put_kernels(store, "old")
    live = kit.start(
        *kit.python(
            f"with kit.database({str(store / KERNELS)!r}) as db:\n"
            "    kit.add_kernel(db, 'live', b'x')\n"
            "    db.execute('BEGIN'); kit.add_kernel(db, 'undone', b'x')\n"
            "    print(flush=True); input(); db.execute('ROLLBACK'); print(flush=True); input()\n"
            "    print(db.execute('SELECT count(*) FROM kern_db').fetchone()[0])"
        )
    )
    live.stdout.readline()
    session = Session(store)
    cache = session.add_worker().own.cache.path
    assert kernels(cache) == {"old", "live"}
    print(file=live.stdin, flush=True)
    put_kernels(cache, "new")
    session.finish()
    assert live.communicate("\n")[0].split() == ["3"]


@pytest.mark.parametrize("logged", [False, True])
def test_a_read_only_store_in_wal_mode_still_seeds(open_folder, unprivileged, logged):
    store = open_folder / "store"
    killed_writer(store) if logged else put_kernels(store, "old", "logged")
    (store / f"{KERNELS}-shm").unlink(missing_ok=True)
    store.chmod(0o555)
    with unprivileged():
        session = Session(store)
        assert kernels(session.add_worker().own.cache.path) == {"old", "logged"}
        session.finish()
    (line,) = session.take_messages()
    assert "records and kernels are not being kept" in line
    assert not kit.worker_folders()


def test_merging_back_reads_only_the_new_kernels(store, monkeypatch):
    put_kernels(store, *map(str, range(50)))
    session = Session(store)
    put_kernels(session.add_worker().own.cache.path, "new")
    seen = []
    monkeypatch.setattr(kernel_db, "_is_wanted", lambda _, row: not seen.append(row[1]))
    session.finish()
    assert seen == ["new"]
    assert len(kernels(store)) == 51


def test_a_cache_begun_afresh_is_merged_whole(store):
    put_kernels(store, "a", "b")
    session = Session(store)
    cache = session.add_worker().own.cache.path
    shutil.rmtree(cache)
    put_kernels(cache, "c", "d", "e")
    session.finish()
    assert kernels(store) == set("abcde")


def test_perf_rows_follow_their_problem_and_not_its_id(tmp_path, store):
    base = put_tunings(tmp_path / "base", {(1, "A"): "1", (1, "B"): "1", (1, "C"): "1"})
    for name in ("1", "2", "store"):
        shutil.copytree(base, tmp_path / name, dirs_exist_ok=True)
    put_tunings(tmp_path / "1", {(7, "A"): "seven", (1, "A"): "2"})
    put_tunings(tmp_path / "2", {(8, "A"): "eight"})
    sql(tmp_path / "2" / PERF_SQLITE, "DELETE FROM perf_db WHERE solver = 'C'")
    put_tunings(store, {(1, "B"): "3"})
    merge([tmp_path / "1", tmp_path / "2"], store, base)
    assert tunings(store) == {(1, "A"): "2", (1, "B"): "3", (7, "A"): "seven", (8, "A"): "eight"}


def test_a_perf_row_without_its_problem_is_skipped(tmp_path, store):
    worker = put_tunings(tmp_path / "w", {(1, "A"): "1", (2, "A"): "2"})
    sql(worker / PERF_SQLITE, "DELETE FROM config WHERE in_h = 2")
    assert merge(worker, store).skipped == [f"{worker / PERF_SQLITE} has 1 damaged row"]
    assert tunings(store) == {(1, "A"): "1"}


def test_the_older_perf_schema_keeps_devices_apart(tmp_path, store):
    for arch in ("gfx906", "gfx908"):
        folder = put_tunings(tmp_path / arch, {(1, "A"): arch})
        sql(folder / PERF_SQLITE, "DROP INDEX idx_perf_db")
        sql(folder / PERF_SQLITE, f"ALTER TABLE perf_db ADD arch TEXT DEFAULT '{arch}'")
    newer = put_tunings(tmp_path / "newer", {(1, "A"): "1"})
    (message,) = merge([tmp_path / "gfx906", tmp_path / "gfx908", newer], store).skipped
    assert "other columns" in message
    rows = sql(store / PERF_SQLITE, "SELECT arch, params FROM perf_db")
    assert rows == [("gfx906", "gfx906"), ("gfx908", "gfx908")]


def test_odd_characters_in_a_folders_name(tmp_path):
    store = tmp_path / os.fsdecode(b"a b?c#d%41\xff")
    merge(put_kernels(tmp_path / "w", "a"), store)
    assert kernels(store) == {"a"}
