"""report(), and our names in the profiler."""

import json
import re

import pytest
import torch
import torch.nn.functional as F

import lanewise_kernels.torch as lw
from lanewise_kernels import native
from lanewise_kernels.devices import host_cpu
from lanewise_kernels.loss.plan import LossCpuTuning
from lanewise_kernels.scatter.plan import ScatterCpuTuning
from lanewise_kernels.torch import _report

PROBABILITIES = "the targets are class probabilities"
SMALL = "stock is faster under 32,768 elements (stock_below)"


def put(count, dtype=torch.float32):
    values = torch.ones(count, 8, dtype=dtype)
    return values[:2].index_put((torch.zeros(count).long(),), values, True)


def test_it_says_what_ran_where_at_what_sizes_and_why():
    with lw.enabled():
        for count in (30, 5000, 10, 30, 9000):
            put(count)
        put(7, torch.int32)
        F.cross_entropy(torch.ones(300, 300), torch.ones(300, 300))
    assert [re.split("  +", line) for line in str(lw.report()).splitlines()[1:]] == [
        ["cross_entropy", "stock", "1", "float32", "300x300", PROBABILITIES],
        ["index_put", "cpu", "2", "float32", "5000x8 to 9000x8"],
        ["index_put", "stock", "3", "float32", "10x8 to 30x8", SMALL],
        ["index_put", "stock", "1", "int32", "7x8", "there is no kernel for int32"],
    ]
    assert json.loads(json.dumps(lw.report().as_dicts()))[1]["largest"] == [9000, 8]
    assert lw.stats()["index_put"] == {"cpu": 2, "triton": 0, "stock": 4}


def test_a_call_that_was_too_small_is_judged_again_when_a_setting_changes():
    def backends():
        put(30)
        F.cross_entropy(torch.ones(30, 8), torch.zeros(30).long())
        F.nll_loss(torch.ones(30, 8), torch.zeros(30).long())
        found = {row.backend for row in lw.report().rows}
        _report.forget_calls()
        return found

    with lw.enabled():
        assert backends() == {"stock"}
        with lw.use_backend("cpu"):
            assert backends() == {"cpu"}
        with (
            ScatterCpuTuning.override(host_cpu(), stock_below=1),
            LossCpuTuning.override(host_cpu(), cross_entropy_stock_below=1, nll_stock_below=1),
        ):
            assert backends() == {"cpu"}
        assert backends() == {"stock"}


def test_a_small_nll_does_not_decide_for_one_of_its_shape_that_is_worth_taking():
    def backend(scores, target):
        F.nll_loss(scores, target)
        (row,) = lw.report().rows
        _report.forget_calls()
        return row.backend

    scores, target = torch.ones(80_000, 8, requires_grad=True), torch.zeros(80_000).long()
    with lw.enabled():
        with torch.no_grad():
            assert backend(scores, target) == "stock"
        assert backend(scores.detach().bfloat16(), target) == "cpu"
        assert backend(scores, target) == "cpu"


def test_a_refused_nll_does_not_decide_for_the_next():
    scores, target = torch.ones(200_000, 8), torch.zeros(200_000).long()
    with lw.enabled():
        with pytest.raises(RuntimeError):
            F.nll_loss(scores, target.int())
        F.nll_loss(scores, target)
    assert lw.stats()["nll_loss"] == {"cpu": 1, "triton": 0, "stock": 1}


def test_plain_assignment_is_no_miss():
    with lw.enabled():
        torch.zeros(3)[torch.tensor([1])] = 2
    assert (lw.stats(), str(lw.report())) == ({}, "Lanewise has seen no calls.")


def test_without_the_cpu_core_calls_go_to_stock_and_say_so(monkeypatch):
    monkeypatch.setattr(native, "WHY_MISSING", "no compiler")
    logits, target = torch.ones(99, 2).half(), torch.zeros(99).long()
    with lw.enabled():
        assert put(99, torch.float16)[0, 0] == 100
    assert lw.index_add(logits, 0, target, logits)[0, 0] == 100
    assert lw.cross_entropy(logits, target) == F.cross_entropy(logits, target)
    assert {(row.backend, "doctor" in row.reason) for row in lw.report().rows} == {("stock", True)}
    with lw.use_backend("cpu"), pytest.raises(RuntimeError, match="CPU core is not installed"):
        lw.nll_loss(logits, target)


def test_the_profiler_shows_our_kernels_by_name():
    table = torch.ones(4, 8, dtype=torch.bfloat16, requires_grad=True)
    index = torch.zeros(64).long()
    with lw.enabled(), torch.profiler.profile() as profile:
        F.cross_entropy(table[index] + F.embedding(index, table), index).backward()
    ours = {event.name for event in profile.events() if event.name.startswith("lanewise::")}
    names = ("index_put", "embedding", "cross_entropy", "cross_entropy_backward")
    assert ours == {f"lanewise::{name}" for name in names}
