"""The gate decides as Python would, without Python, and is built safely."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kernel_testing import deterministic

import lanewise_kernels.torch as lw
from lanewise_kernels.devices import describe
from lanewise_kernels.loss.plan import LossCpuTuning
from lanewise_kernels.scatter.plan import ScatterCpuTuning
from lanewise_kernels.segment.plan import SegmentCpuTuning
from lanewise_kernels.torch import _gate, _report

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.triton])]


@pytest.fixture(autouse=True)
def _built():
    why = _gate.load()
    if why and why.startswith("it cannot be built") and "No such file" in why:  # No compiler.
        pytest.skip(why)
    assert why is None


def spread(x, i):
    return i[:, None].expand_as(x)


CALLS = {
    "getitem": lambda x, i: x[i],
    "two indices": lambda x, i: x[i[:, None], i[:2]],
    "columns": lambda x, i: x[:, i],
    "assignment": lambda x, i: x.clone().index_put_((i,), x.new_ones(())),
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "bag": lambda x, i: F.embedding_bag(i[None], x),
    "scatter_add": lambda x, i: x.scatter_add(0, spread(x, i), x),
    "gather": lambda x, i: x.gather(0, spread(x, i).contiguous()),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, spread(x, i), x, "mean"),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x, "amax"),
    "integers": lambda x, i: x + i.index_add(0, i, i)[0],
    "nll_loss": F.nll_loss,
    "cross_entropy": F.cross_entropy,
    "probabilities": lambda x, i: F.cross_entropy(x, x.detach()),
}


def train(call, rows, width, dtype=torch.float32, device="cpu"):
    x = torch.ones(rows, width, dtype=dtype, device=device, requires_grad=True)
    call(x, torch.arange(rows, device=device) % 2).sum().backward()


@contextmanager
def our_python_functions():
    seen = []

    def watch(frame, event, _):
        if event == "call" and "lanewise_kernels" in frame.f_code.co_filename:
            seen.append(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield seen
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_small_calls_of_new_sizes_never_enter_python(name, device):
    if device == "cuda" and name in ("getitem", "two indices", "columns"):
        pytest.skip("a GPU's index_put is ours at every size")
    with lw.enabled():
        train(CALLS[name], 5, 4, device=device)
        before = lw.stats()
        with our_python_functions() as seen:
            train(CALLS[name], 11, 6, device=device)
    assert seen == []
    assert (lw.stats() == before) == (name == "assignment")


@pytest.mark.gpu
@pytest.mark.triton
def test_a_gpus_rules_follow_deterministic_mode_in_autograds_own_thread():
    def where():
        _report.forget_calls()
        train(CALLS["index_select"], 20, 4, device="cuda")
        return [(row.backend, "thread" in row.reason) for row in lw.report().rows]

    with lw.enabled():
        assert where() == where() == [("stock", False)]
        with deterministic():
            assert where() == [("triton", False)]


def test_the_report_is_the_same_when_python_judges_every_call(monkeypatch):
    def report():
        choose = random.Random(0).choice
        _report.forget_calls()
        with (
            lw.enabled(),
            ScatterCpuTuning.override(cpu, stock_below=100),
            SegmentCpuTuning.override(cpu, stock_below=200),
            LossCpuTuning.override(cpu, nll_stock_below=120, cross_entropy_stock_below=300),
        ):
            for _ in range(1500):
                sizes = choose([2, 8, 9, 15, 25, 32, 33, 50]), choose([2, 4, 12, 20])
                dtype = choose([torch.float32, torch.bfloat16])
                with torch.autocast("cpu", enabled=choose([False, False, True])):
                    train(choose(list(CALLS.values())), *sizes, dtype)
        return {
            (row.operation, row.backend, row.dtype, row.calls)
            for row in lw.report().rows
            if row.backend != "stock"
        }, lw.stats()

    cpu = describe(torch.device("cpu"))
    gated = report()
    monkeypatch.setattr(_gate, "teach", lambda rule: None)
    assert report() == gated


# It loads no torch of its own: the compiler is a stand-in that copies the gate that we have.
COMPILER = """#!/bin/sh
echo built >> "$0.log"; sleep 0.2
for last; do :; done; cp "$GATE" "$last"
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    built, compiler = tmp_path / "built.so", tmp_path / "compiler"
    with open(_gate.library._name, "rb") as gate:  # noqa: PTH123
        built.write_bytes(gate.read())
    compiler.write_text(COMPILER)
    compiler.chmod(0o700)
    for name, value in {"CXX": compiler, "GATE": built, "XDG_CACHE_HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path / "lanewise"


def builds(cache):
    return len(cache.with_name("compiler.log").read_text().split())


def test_many_ranks_compile_once_and_privately(cache):
    umask = os.umask(0)
    try:
        with ThreadPoolExecutor(4) as ranks:
            list(ranks.map(lambda _: _gate._from_cache(), range(4)))
    finally:
        os.umask(umask)
    assert builds(cache) == 1
    assert [path.stat().st_mode & 0o077 for path in (cache, *cache.glob("*.so"))] == [0, 0]


@pytest.mark.parametrize("opened", ["folder", "file"])
def test_what_others_can_write_is_not_loaded(cache, opened):
    _gate._from_cache()
    (cache if opened == "folder" else next(cache.glob("*.so"))).chmod(0o777)
    _gate._from_cache()
    assert builds(cache) == 2


def test_it_builds_where_torchs_package_only_links_to_its_libraries_as_in_conda(
    tmp_path, monkeypatch
):
    (tmp_path / "lib").mkdir()
    for library in Path(torch.__file__).with_name("lib").iterdir():
        (tmp_path / "lib" / library.name).symlink_to(library)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert _gate._from_folder(tmp_path).gate_forget


def test_without_a_compiler_enable_works_and_doctor_says_what_is_lost(tmp_path):
    script = """
import torch, lanewise_kernels.torch as lw
from lanewise_kernels.cli import main
from lanewise_kernels.commands import doctor
lw.enable()
for count in (3, 3, 600):
    ones = torch.ones(count, dtype=torch.bfloat16)
    assert torch.zeros(1).bfloat16().index_add(0, ones.long() - 1, ones) == count
assert lw.stats()["index_add"] == {"cpu": 1, "triton": 0, "stock": 2}
doctor._probe = lambda timeout: {}
main(["doctor"])
"""
    environment = os.environ | {"CXX": "no-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    environment["COLUMNS"] = "400"
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "small calls pass through Python" in shown
    assert "no-compiler" in shown
