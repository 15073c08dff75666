"""The GPU timers keep the host's time out of the kernels'."""

import pytest
import torch
from cuda_stand_in import HOST_TICKS, CudaStandIn

from lanewise_kernels.devices import TARGETS
from lanewise_kernels.trials import bench
from lanewise_kernels.trials.bench import Bench, Contender, Timing
from lanewise_kernels.trials.replay import Replay, cache_flush


@pytest.fixture
def stand_in(monkeypatch):
    return CudaStandIn(monkeypatch)


def test_a_replay_holds_the_kernels_alone(stand_in):
    replay = Replay(lambda: [stand_in.launch(3), stand_in.launch(4)])
    assert (replay.captured, replay.device_seconds(lambda: stand_in.launch(50))) == (True, 7)
    assert replay.host_seconds > 0


def test_a_call_that_waits_is_timed_whole_and_says_so(stand_in):
    replay = Replay(lambda: [stand_in.launch(3), stand_in.wait()])
    assert (replay.captured, replay.device_seconds(lambda: None)) == (False, HOST_TICKS + 3)
    assert stand_in.debug_mode == 0


def test_plans_are_compared_by_their_kernels_and_thresholds_with_the_host(stand_in, monkeypatch):
    monkeypatch.setattr(bench, "cache_flush", lambda: lambda: None)
    on_gpu = Bench(torch.device("cuda"), "triton", TARGETS["gfx942"], 4096)
    quick, slow = (Contender(lambda ticks=ticks: stand_in.launch(ticks)) for ticks in (2, 8))
    assert on_gpu.ratio(quick, slow) == 0.25
    monkeypatch.setattr(Bench, "race", lambda *_, **__: [[Timing(2, 16)], [Timing(8, 1)]])
    assert (on_gpu.ratio(quick, slow), on_gpu.ratio(quick, slow, with_host=True)) == (0.25, 2)


@pytest.mark.gpu
def test_a_real_replay_does_the_work():
    total = torch.zeros(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        replay = Replay(lambda: total.add_(1))
        before = total.item()
        assert replay.device_seconds(cache_flush()) > 0
        assert (replay.captured, total.item()) == (True, before + 1)
