"""Routing and the cost model, as pure functions: a GPU's decisions need no GPU."""

import pytest

from lanewise_kernels import costs
from lanewise_kernels.loss import routing as loss
from lanewise_kernels.loss.plan import LossCpuTuning, LossGpuTuning
from lanewise_kernels.profiles import NEVER
from lanewise_kernels.routing import place
from lanewise_kernels.scatter import routing as scatter
from lanewise_kernels.scatter.cpu_plan import ScatterCpuTuning
from lanewise_kernels.scatter.plan import ScatterGpuTuning

OURS = None


@pytest.mark.parametrize(
    ("device", "dtype", "flags", "backend"),
    [
        ("cuda", "bfloat16", {}, "triton"),
        ("cuda", "float32", {"has_cpu_core": False}, "triton"),
        ("cuda", "int64", {"forced": "triton"}, "stock"),
        ("cpu", "float64", {}, "cpu"),
        ("cpu", "float32", {"gpu_takes_cpu_tensors": True}, "cpu"),
        ("cpu", "float32", {"has_cpu_core": False}, "stock"),
        ("cpu", "float32", {"forced": "triton", "gpu_takes_cpu_tensors": True}, "triton"),
        ("mps", "float32", {}, "stock"),
    ],
)
def test_place(device, dtype, flags, backend):
    found = place(device, dtype, **flags)
    assert (found.backend, bool(found.why_stock)) == (backend, backend == "stock")


@pytest.mark.parametrize(("device", "forced"), [("cuda", "cpu"), ("cpu", "triton")])
def test_a_backend_that_cannot_take_the_tensor_is_an_error(device, forced):
    with pytest.raises(RuntimeError, match=f"use_backend.'{forced}'"):
        place(device, "float32", forced=forced)


def assert_decides(why, setting):
    assert why is None if setting is OURS else f"({setting})" in why


GPU = ScatterGpuTuning(stock_below=1000, embedding_stock_below=100)
TUNED = ScatterGpuTuning(beats_atomics_from=5000)


@pytest.mark.parametrize(
    ("call", "flags", "tuning", "setting"),
    [
        (("index_put", False, 10, 999), {}, GPU, "stock_below"),
        (("index_put", False, 10, 1000), {}, GPU, OURS),
        (("index_put", False, 10, 10**9), {"compiled": True}, GPU, "beats_atomics_from"),
        (("index_put", True, 9, 9), {"compiled": True}, GPU, OURS),
        (("index_add", False, 10, 10**9), {}, GPU, "beats_atomics_from"),
        (("index_add", False, 10, 1000), {"deterministic": True}, GPU, OURS),
        (("index_add", True, 8, 8 * 4096), {}, GPU, "beats_atomics_from"),
        (("index_add", True, 9, 9), {}, GPU, OURS),
        (("scatter_add", False, 10, 4999), {}, TUNED, "beats_atomics_from"),
        (("scatter_add", False, 10, 5000), {}, TUNED, OURS),
        (("embedding", False, 99, 10**6), {}, GPU, "embedding_stock_below"),
        (("embedding", False, 100, 100), {}, GPU, OURS),
        (("embedding", True, 99, 99), {}, GPU, OURS),
        (("embedding", True, 10**6, 10**9), {"compiled": True}, GPU, "beats_atomics_from"),
        (("index_add", False, 10, 2**15), {}, ScatterCpuTuning(stock_below=NEVER), "stock_below"),
        (("index_put", False, 10, 2**15), {}, ScatterCpuTuning(stock_below=NEVER), OURS),
    ],
)
def test_scatter(call, flags, tuning, setting):
    assert_decides(scatter.why_stock(scatter.ScatterCall(*call, **flags), tuning), setting)


LOSS_GPU = LossGpuTuning(nll_stock_below_rows=1000, cross_entropy_stock_below=10**6)


@pytest.mark.parametrize(
    ("call", "flags", "tuning", "setting"),
    [
        (("nll_loss", 4, 999, 10**6), {}, LOSS_GPU, "nll_stock_below_rows"),
        (("nll_loss", 4, 1000, 2), {}, LOSS_GPU, OURS),
        (("nll_loss", 4, 10**6, 2), {}, LossGpuTuning(nll_stock_below=10**7), "nll_stock_below"),
        (("nll_loss", 4, 4, 2), {"spatial": True}, LOSS_GPU, OURS),
        (("cross_entropy", 4, 999, 1000), {}, LOSS_GPU, "cross_entropy_stock_below"),
        (("cross_entropy", 4, 10, 10**5), {}, LOSS_GPU, OURS),
        (("cross_entropy", 4, 1000, 2), {}, LOSS_GPU, OURS),
        (("cross_entropy", 4, 4, 2), {"smooths_with_weights": True}, LOSS_GPU, OURS),
        (("cross_entropy", 2, 256, 10), {}, LOSS_GPU, "cross_entropy_stock_below"),
        (("cross_entropy", 2, 257, 10), {}, LOSS_GPU, OURS),
        (("cross_entropy", 2, 1, 10), {"explicit": True}, LOSS_GPU, OURS),
        (("nll_loss", 4, 32, 50_257), {}, LossCpuTuning(), "nll_stock_below"),
        (("nll_loss", 4, 4096, 50_257), {}, LossCpuTuning(), OURS),
        (
            ("nll_loss", 4, 4096, 50_257),
            {"needs_gradient": False},
            LossCpuTuning(),
            "nll_stock_below",
        ),
        (("nll_loss", 4, 4, 2), {"spatial": True, "contiguous": False}, LossCpuTuning(), OURS),
    ],
)
def test_loss(call, flags, tuning, setting):
    assert_decides(loss.why_stock(loss.LossCall(*call, **flags), tuning), setting)


@pytest.mark.parametrize(
    ("race", "threshold"),
    [
        (costs.index_put, ScatterGpuTuning().stock_below),
        (costs.index_add, ScatterGpuTuning().beats_atomics_from),
        (costs.embedding, ScatterGpuTuning().embedding_stock_below),
        (costs.nll_loss, LossGpuTuning().nll_stock_below_rows),
        (costs.cross_entropy, LossGpuTuning().cross_entropy_stock_below),
    ],
)
def test_a_default_is_where_the_model_stops_expecting_a_slowdown_of_a_tenth(race, threshold):
    def slowdown(size):
        ours, stock = race(size)
        return ours.microseconds / stock.microseconds

    sizes = {int(1.3**power) for power in range(90)}
    assert all(slowdown(size) <= 1.1 for size in sizes if size >= threshold)
    assert threshold == 0 or slowdown(min(threshold // 2, max(sizes))) > 1.1
