"""The thread rule and the launch plans, which need no GPU."""

import dataclasses
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lanewise_kernels.devices import TARGETS
from lanewise_kernels.loss.plan import (
    LAUNCH_POLICIES,
    LossGpuTuning,
    Shape,
    nll_threads,
    plan_backward,
    plan_forward,
)

MI300X = TARGETS["gfx942"]


def test_the_thread_rule_steps_where_pytorchs_does():
    steps = {n: nll_threads(n) for n in range(1, 40_000) if nll_threads(n) != nll_threads(n - 1)}
    assert steps == {736: 64, 1456: 128, 2912: 256, 5808: 512, 11_600: 1024}
    assert (nll_threads(0), nll_threads(2**40)) == (32, 1024)


def test_threads_come_in_whole_waves():
    assert [nll_threads(rows, 64) for rows in (1, 735, 1455, 1456)] == [64, 64, 64, 128]


@pytest.mark.parametrize(
    ("policy", "rows", "workgroups", "waves", "tile_rows"),
    [
        ("fixed-32", 4096, 1, 1, 32),
        ("upstream", 4096, 1, 4, 256),
        ("lanewise", 4096, 1, 4, 1024),
        ("upstream", 8192, 1, 8, 512),
        ("lanewise", 32, 1, 4, 1024),
        ("fixed-32", 2**20, 1, 1, 32),
        ("upstream", 2**20, 1, 16, 1024),
        ("lanewise", 2**20, 1024, 4, 1024),
    ],
)
def test_launch_policies(policy, rows, workgroups, waves, tile_rows):
    tuning = LossGpuTuning(**LAUNCH_POLICIES[policy])
    plan = plan_forward(Shape(rows, 100, 4, True), False, MI300X, tuning).reduce
    assert (plan.workgroups, plan.waves, plan.tile_rows) == (workgroups, waves, tile_rows)


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize(
    ("classes", "adjacent"),
    [*itertools.product([2, 10, 21, 100, 1000, 50_257], [False, True]), (262_144, True)],
)
def test_64_megabytes_fill_the_chip(classes, itemsize, adjacent):
    shape = Shape(64 * 10**6 // (classes * itemsize) + 1, classes, itemsize, adjacent)
    forward = plan_forward(shape, True, MI300X, LossGpuTuning())
    assert (forward.scan or forward.reduce).workgroups >= 1024
    assert plan_backward(shape, adjacent, True, MI300X, LossGpuTuning()).workgroups >= 1024


sizes = st.integers(0, 33).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))
tunings = st.builds(
    LossGpuTuning,
    **{
        field.name: st.sampled_from(field.metadata["choices"])
        for field in dataclasses.fields(LossGpuTuning)
        if field.metadata
    },
)


@settings(max_examples=300)
@given(
    st.builds(Shape, sizes, sizes, st.sampled_from([2, 4, 8]), st.booleans()),
    st.booleans(),
    st.sampled_from(list(TARGETS.values())),
    tunings,
)
def test_every_plan_covers_the_scores_within_the_devices_limits(shape, flag, device, tuning):
    forward = plan_forward(shape, flag, device, tuning)
    assert forward.reduce.splits == 1
    for plan in filter(
        None,
        (
            forward.scan,
            forward.reduce,
            plan_backward(shape, flag, shape.rows % 2 == 0, device, tuning),
        ),
    ):
        assert 1 <= plan.workgroups <= min(plan.units, device.max_workgroups(plan.waves))
        assert plan.waves * device.wave_size <= 1024
        assert (plan.tiles - 1) * plan.tile_rows < shape.rows <= plan.tiles * plan.tile_rows
        assert (plan.splits - 1) * plan.span < shape.classes <= plan.splits * plan.span
        assert {size.bit_count() for size in (plan.waves, plan.tile_rows, plan.tile_classes)} == {1}
