"""What only the Triton kernels have: launch policies, grids, wide indices and machine code."""

from pathlib import Path

import pytest
import torch
from kernel_testing import compiled_by, dtype_id, expect_older_tritons_to_miss
from loss_testing import (
    LOSSES,
    assert_matches_float64,
    loss_and_gradient,
    random_case,
    random_weight,
)
from memory_watch import watch_memory

import lanewise_kernels.torch as lw
from lanewise_kernels.devices import TARGETS, Device
from lanewise_kernels.gpu.launch import launch_device
from lanewise_kernels.loss import gpu, plan
from lanewise_kernels.loss.plan import LAUNCH_POLICIES, LossGpuTuning

# The interpreter computes with NumPy, which warns about the infinities in masked lanes.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(600, 5), (300, 21), (3, 1031), (2, 37, 70)]


@pytest.fixture(autouse=True)
def _small_tiles():
    """One wave a workgroup, so that small inputs need several."""
    device = launch_device(torch.empty(0, device=DEVICE))
    tuning = {"waves": 1, "vectors_per_lane": 2, "single_workgroup_rows": 2}
    with lw.use_backend("triton"), LossGpuTuning.override(device, **tuning):
        yield


@pytest.mark.triton
@pytest.mark.parametrize("policy", LAUNCH_POLICIES)
def test_every_launch_policy_gives_the_loss(policy):
    scores, target = random_case((200, 3), device=DEVICE)
    with LossGpuTuning.override(launch_device(scores), **LAUNCH_POLICIES[policy]):
        assert_matches_float64("nll_loss", "triton", scores, target, weight=random_weight(scores))


@pytest.mark.triton
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_more_units_than_the_grid_can_hold_with_64_bit_indices(monkeypatch, shape):
    monkeypatch.setattr(Device, "max_workgroups", lambda *_: 2)
    monkeypatch.setattr(plan, "MAX_PARTIAL_SUMS", 2)
    monkeypatch.setattr(gpu, "_FINISH_LANES", 1)
    monkeypatch.setattr(gpu, "_NARROW_INDEX_BELOW", 0)
    scores, target = random_case(shape, device=DEVICE)
    options = {"weight": random_weight(scores), "label_smoothing": 0.1}
    assert_matches_float64("cross_entropy", "triton", scores, target, **options)


@pytest.mark.triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_id)
@pytest.mark.parametrize("classes", [1, 2, 16, 17, 33, 255, 511, 512, 513])
def test_tiles_of_short_rows_end_anywhere(classes, dtype):
    """One whole tile, then one that ends within a vector if it can."""
    rows = plan._tile(plan.Shape(1, classes, 4, True), TARGETS["gfx942"], 1).tile_rows + 3
    scores, target = random_case((rows, classes), dtype, DEVICE)
    target[1] = -100
    with watch_memory():
        assert_matches_float64("cross_entropy", "triton", scores, target, reduction="none")


@pytest.mark.triton
@pytest.mark.parametrize("name", LOSSES)
def test_columns_that_are_fetched_in_vectors(name):
    scores, target = random_case((2, 5, 16, 16), device=DEVICE)
    with LossGpuTuning.override(launch_device(scores), workgroups_per_unit=0):
        assert_matches_float64(name, "triton", scores, target)


@pytest.mark.triton
@pytest.mark.cpu_tensors
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bad_targets_touch_nothing_out_of_bounds(monkeypatch, name, shape):
    """On a GPU the assertion is asynchronous, so the backward may be launched too."""
    verdicts = []
    monkeypatch.setattr(torch, "_assert_async", lambda flag, _: verdicts.append(bool(flag)))
    scores, target = random_case(shape)
    target.view(-1)[0], target.view(-1)[-1] = -1, shape[1]
    smoothing = {"label_smoothing": 0.1} if name == "cross_entropy" else {}
    with watch_memory():
        loss_and_gradient(
            getattr(lw, name), scores, target, weight=random_weight(scores), **smoothing
        )
    assert verdicts == [False]


def test_calls_that_no_workload_makes_compile_well():
    reports = compiled_by(Path(__file__).with_name("loss_compile_probe.py"))
    assert {report["kernel"] for report in reports} == {
        "cross_entropy_scan_wide",
        "cross_entropy_scan_columns",
        "loss_reduce_rows",
        "loss_finish",
        "loss_gradient",
    }
    for report in reports:
        assert report["scratch_bytes"] == 0, report
    # Some of these keep scalar registers in the lanes of a vector one, which touches no memory.
    missing = [report for report in reports if set(report["missed"]) - {"no spills or scratch"}]
    expect_older_tritons_to_miss(missing)
    assert missing == []
