"""Merging the find database and the text perf database."""

import os
import random
import shutil
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from miopen_kit import FIND, PERF, put, put_times, record, times

from lanewise_miopen import merge
from lanewise_miopen.databases import text_format
from lanewise_miopen.disk import files
from lanewise_miopen.disk.layout import Kind


@pytest.mark.parametrize(
    ("base", "ours", "workers", "expected"),
    [
        pytest.param("a1", "a1", ["a1 b1", "a1 c1"], "a1 b1 c1", id="union"),
        pytest.param("a1", "a1", ["a2", "a1"], "a2", id="an idle worker undoes nothing"),
        pytest.param("a1", "a3", ["a1"], "a3", id="nor the store's own change"),
        pytest.param("a1", "a1", ["a2", "a9"], "a9", id="the later wins, though slower"),
        pytest.param("a1 b1", "a1 b1", ["a1", "a1 b1"], "a1", id="a deletion"),
        pytest.param("a1 b1", "a1 b2", ["a1"], "a1 b2", id="a change outlives a deletion"),
        pytest.param("a1 b1", "a1 b1", ["a1", "a1 b2"], "a1 b2", id="in either order"),
        pytest.param("a1 b1", "a1", ["a1 b1 c1"], "a1 c1", id="deleted stays deleted"),
        pytest.param("a1", "a1", [""], "a1", id="an empty file deletes nothing"),
        pytest.param("a1 b1 c1", "a1 b1 c1", ["a2"], "a2 b1 c1", id="nor one cut short"),
        pytest.param("a1", "a1", ["b1"], "a1 b1", id="nor one begun afresh"),
        pytest.param(None, "a1 b1", ["a2"], "a2 b1", id="with no base the source wins"),
        pytest.param(None, "a1", ["a2", "a1"], "a1", id="and the later source"),
    ],
)
def test_find_rules(tmp_path, store, base, ours, workers, expected):
    def parse(text):
        return {word[0]: int(word[1]) for word in text.split()}

    sources = [put_times(tmp_path / f"w{n}", **parse(text)) for n, text in enumerate(workers)]
    base = base and put_times(tmp_path / "base", **parse(base))
    put_times(store, **parse(ours))
    for _ in range(2):
        merge(sources, store, base)
        assert times(store) == parse(expected)


def test_a_find_record_is_replaced_whole_and_item_order_means_nothing(tmp_path, store):
    base = put(tmp_path / "base", "a=X:1,0,x;Y:2,0,y\nb=X:1,0,x;Y:2,0,y\n")
    worker = put(tmp_path / "worker", "a=Z:3,0,z\nb=Y:2,0,y;X:1,0,x\n")
    put(store, "a=X:1,0,x;Y:2,0,y\nb=W:1,0,w\n")
    merge(worker, store, base)
    assert (store / FIND).read_text() == "a=Z:3,0,z\nb=W:1,0,w\n"


def test_small_sources_do_not_cost_a_visit_to_each_of_the_stores_records(
    tmp_path, store, monkeypatch
):
    put_times(store, **{f"k{n}": 1 for n in range(1000)})
    visited, get = [], text_format.Difference.get
    monkeypatch.setattr(text_format.Difference, "get", lambda *a: visited.append(a) or get(*a))
    merge([put_times(tmp_path / name, **{name: 1}) for name in "abc"], store)
    assert len(times(store)) == 1003
    assert len(visited) < 10


def test_perf_merges_by_solver(tmp_path, store):
    base = put(tmp_path / "base", "k=A:1;B:1;C:1\n", PERF)
    first = put(tmp_path / "1", "k=A:2;B:1;C:1;D:Gemm<1, Scheduler: v3>\n", PERF)
    second = put(tmp_path / "2", "k=A:1;B:2\n", PERF)
    put(store, "k=A:1;B:3;C:1\n", PERF)
    report = merge([first, second], store, base)
    assert (store / PERF).read_text() == "k=A:2;B:2;D:Gemm<1, Scheduler: v3>\n"
    assert (report.added, report.updated, report.removed, report.conflicts) == (1, 2, 1, 1)


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "indented and padded": lambda text: ("  " + text.replace("\n", " \t\n")).encode(),
    "repeated key": lambda text: (text + record(text[0], 7)).encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("edited", ["base", "worker", "store"])
def test_files_as_people_save_them(tmp_path, store, save, edited):
    put_times(tmp_path / "base", a=1, b=1, c=1)
    put_times(tmp_path / "worker", a=1, b=2, d=1)
    put_times(store, a=3, b=1, c=1, e=1)
    put(tmp_path / edited, save((tmp_path / edited / FIND).read_text()))
    assert merge(tmp_path / "worker", store, tmp_path / "base").skipped == []
    assert times(store) == {"a": 3, "b": 2, "d": 1, "e": 1}


@pytest.mark.parametrize(
    "line",
    [
        "no key here\n",
        "=Gemm:1,0,x\n",
        "b=\n",
        "b=Gemm\n",
        "b=Gemm:1\n",
        "b=Gemm:fast,0,x\n",
        "b=Gemm:1,0,x;Win\n",
        "b=Gemm:1,0,\0\0\0\n",
        "b=Gemm:1,0,\xe9\n",
        "b=Gemm:1,0,miopenConv" + record("c"),
        "b=Gemm:5,0,miopenConvolutionFwdAl",
    ],
)
def test_a_damaged_line_is_reported_and_neither_spreads_nor_deletes(tmp_path, store, line):
    base = put_times(tmp_path / "base", a=1, b=1, z=1)
    put_times(store, a=1, b=1, z=1)
    (message,) = merge(put(tmp_path / "w", record("a", 2) + line), store, base).skipped
    assert f"{tmp_path / 'w' / FIND} has 1 damaged line (line 2:" in message
    assert times(store) == {"a": 2, "b": 1, "z": 1}


def test_a_truncated_perf_file_changes_nothing(tmp_path, store):
    base = put(tmp_path / "base", "a=A:1\nb=A:1,2,3\nc=A:1\n", PERF)
    shutil.copytree(base, store, dirs_exist_ok=True)
    assert merge(put(tmp_path / "w", "a=A:1\nb=A:1,2", PERF), store, base).skipped
    assert (store / PERF).read_text() == (base / PERF).read_text()


def test_the_sound_solvers_of_a_damaged_perf_line_are_kept(tmp_path, store):
    assert merge(put(tmp_path / "w", "a=A:1;junk;B:n=2\nb=A:1,c=B:2;C:3\n", PERF), store).skipped
    assert (store / PERF).read_text() == "a=A:1;B:n=2\n"


def test_the_stores_own_damage_is_set_aside(tmp_path, store):
    put(store, record("a") + "my note\n")
    assert merge(put_times(tmp_path / "w", b=1), store).skipped
    assert times(store) == {"a": 1, "b": 1}
    assert [file.read_text() for file in (store / "lanewise-damaged").iterdir()] == ["my note\n"]


def test_a_rewrite_that_miopen_did_not_finish(tmp_path, store):
    put(store, record("a"), f"{FIND}.temp")
    renaming = put(tmp_path / "renaming", record("b"), f"{FIND}.temp")
    writing = put(put_times(tmp_path / "writing", c=1), record("d"), f"{FIND}.temp")
    merge([renaming, writing], store)
    assert times(store) == {"a": 1, "b": 1, "c": 1}


def test_stamp_mode_owner_and_link_of_the_stores_file(tmp_path, store):
    real = put_times(tmp_path / "elsewhere", a=1) / FIND
    real.chmod(0o640)
    owner = os.geteuid() or 1234
    os.chown(real, owner, -1)
    put(store, "9" * 18, f"{FIND}.time")
    (store / FIND).symlink_to(real)
    before = time.monotonic_ns()
    merge(put_times(tmp_path / "w", b=1), store)
    assert times(real.parent) == {"a": 1, "b": 1}
    assert (real.stat().st_mode & 0o777, real.stat().st_uid) == (0o640, owner)
    assert before < int((store / f"{FIND}.time").read_text()) < time.monotonic_ns()


def test_only_files_of_one_name_meet(tmp_path, store):
    names = ["gfx90a.HIP.3_5_1_a-dirty b.fusion.ufdb.txt", "batchnorm_gfx90a6e.HIP.3_6_0_.udb.txt"]
    for name in names:
        put(tmp_path / "w", record("b"), name)
    merge(tmp_path / "w", put_times(store, a=1))
    assert times(store) == {"a": 1}
    assert [(store / name).read_text() for name in names] == [record("b")] * 2


def test_oversized_and_special_files_are_refused_unread(tmp_path, store):
    worker = put(tmp_path / "w", "")
    os.truncate(worker / FIND, files.MAX_BYTES + 1)
    os.mkfifo(worker / PERF)
    pipe, large = merge(worker, store).skipped
    assert "not a regular file" in pipe
    assert "limit of 1 GiB" in large


LINES = st.lists(st.builds("{}=S:{}".format, st.integers(0, 15), st.integers(0, 1)), max_size=20)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@pytest.mark.parametrize("patience", [0, 32])
@given(old=LINES, extra=LINES, cut=st.slices(20), block=st.integers(1, 30))
def test_skipping_shared_blocks_equals_a_full_comparison(
    monkeypatch, old, extra, cut, block, patience
):
    def parse(lines):
        return {line.split("=")[0].encode(): line.encode() for line in reversed(lines)}

    def join(lines):
        return "".join(f"{line}\n" for line in lines).encode()

    monkeypatch.setattr(text_format, "_BLOCK_BYTES", block)
    monkeypatch.setattr(text_format, "_MOST_MISSES", patience)
    new = list(old)
    new[cut.start : cut.stop] = extra
    difference = text_format.Table(join(old), Kind.PERF).compare(join(new))
    before, after = parse(old), parse(new)
    assert not difference.damaged
    assert difference.changed == dict(after.items() - before.items())
    assert set(difference.missing()) == before.keys() - after.keys()
    assert all(difference.get(key) == after.get(key) for key in before | after)


def tuning_session(seed, problems=600):
    """Generated databases with the traits of real ones, by file name.

    Keys have two or three dimensions, items come in no order, and perf values hold colons, spaces
    and angle brackets. Another seed re-times every problem, re-tunes some and drops solvers.
    """
    chance, find, legacy, perf = random.Random(seed), [], [], []
    solvers = {
        "GemmFwdRest": "GEMM",
        "ConvBinWinogradRxSf3x2": "Winograd",
        "ConvCk": "ImplicitGEMM",
    }
    for n in range(problems):
        sizes = [n + 1, 16 + n % 7, 16, *[9] * (n % 2)]
        layout = (
            ("NCHW", "NCDHW")[n % 2],
            ("FP32", "FP16", "BF16")[n % 3],
            "FBW"[n % 3] + "_g4" * (n % 5 == 0),
        )
        key = "-".join(map(str, [*sizes, "3x3", 64, "1x1", 0, *layout]))
        timed = [
            (
                name,
                f"{10 ** chance.uniform(-6, 4):g},{chance.randrange(2) << 28}",
                f"miopenConvolutionFwdAlgo{solvers[name]}",
            )
            for name in chance.sample(list(solvers), chance.randint(1, 3))
        ]
        find.append(f"{key}=" + ";".join(f"{name}:{cost},{algo}" for name, cost, algo in timed))
        legacy.append(
            f"{key}=" + ";".join(f"{a}:{name},{cost},{a},not used" for name, cost, a in timed)
        )
        tile = chance.choice([64, 128])
        items = [
            f"ConvCk:DeviceGroupedConv_V3<256, {tile}, OddC, Scheduler: Intrawave, Version: v3>"
        ]
        items += [f"ConvAsm:fwd,nhwc,bf16,0,1,{tile},64"] * chance.randrange(2)
        perf.append("x".join(map(str, [*sizes, 3, 3, 64, *layout])) + "=" + ";".join(items))
    named = {FIND: find, PERF: perf, "gfx90a68.HIP.2_19_0.ufdb.txt": legacy}
    return {name: "\n".join([*lines, ""]) for name, lines in named.items()}


def test_lifelike_databases_pass_through_unchanged(tmp_path, store):
    for name, text in tuning_session(0).items():
        assert merge(put(tmp_path / name[-9:-4], text, name) / name, store).skipped == []
        assert (store / name).read_text() == text


def test_a_lifelike_retuning_survives_an_idle_worker(tmp_path, store):
    def entries(path):
        lines = (line.split("=", 1) for line in path.read_text().splitlines())
        return {(key, item) for key, body in lines for item in body.split(";")}

    before, after = tmp_path / "before", tmp_path / "after"
    for folder, session in ((before, tuning_session(0)), (after, tuning_session(1, 620))):
        for name, text in session.items():
            put(folder, text, name)
    merge(before, store)
    report = merge([after, before], store, before)
    assert min(report.added, report.updated, report.removed) > 50
    for path in after.iterdir():
        assert entries(store / path.name) == entries(path)


def test_a_line_of_many_ambiguous_items_is_judged_at_once():
    """One pattern for the whole line would try 2^200 ways, and this test would never end."""
    line = ("k=" + ";".join(f"S{n}:1,2,3,4" for n in range(200))).encode()
    assert text_format.has_usable_values(line, Kind.FIND)
    assert not text_format.has_usable_values(line + b";T:x", Kind.FIND)
