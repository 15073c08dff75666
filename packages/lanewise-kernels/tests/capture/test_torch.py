"""``capture_step``: its order of work over a stand-in for ``torch.cuda``, and for real on a GPU."""

import copy
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from lanewise_kernels.capture import CaptureError, capture_step, settings, torch_step

MIB = 1 << 20
EXHAUSTED = "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasDtrsmBatched(...)`"


class TorchCudaStandIn:
    """Tracks the current stream, the capture and the workspace size. Replays are only counted."""

    def __init__(self):
        self.on, self.capturing, self.workspace, self.replays = None, False, 32 * MIB, 0

    def install(self, monkeypatch):
        replacements = {
            "device": nullcontext,
            "current_device": lambda: 0,
            "current_stream": lambda: self.on,
            "is_current_stream_capturing": lambda: self.capturing,
            "get_device_properties": lambda _: SimpleNamespace(gcnArchName="gfx942:xnack-"),
            "Stream": lambda: SimpleNamespace(wait_stream=lambda _: None),
            "CUDAGraph": lambda: self,
            "stream": self.using,
            "graph": lambda _, stream, capture_error_mode: self.using(stream, capturing=True),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch.backends.cuda, "cublas_workspace_size", self.size, raising=False)
        monkeypatch.setattr(torch_step, "_device_of", lambda *_: 0)
        for name in settings.TORCH_CONFIGS:
            monkeypatch.delenv(name, raising=False)
        return self

    @contextmanager
    def using(self, stream, capturing=False):
        self.on, self.capturing = stream, capturing
        yield
        self.on, self.capturing = None, False

    def size(self, size=None):
        assert size is None or not self.capturing
        self.workspace = size or self.workspace
        return self.workspace

    def replay(self):
        self.replays += 1


@pytest.fixture
def cuda(monkeypatch):
    return TorchCudaStandIn().install(monkeypatch)


def test_capture_follows_warm_forward_and_backward_runs_on_its_own_stream(cuda):
    x, backwards = torch.ones(3, requires_grad=True), []

    def step(x):
        loss = (2 * x).sum()
        loss.register_hook(lambda _: backwards.append((id(cuda.on), cuda.capturing)))
        loss.backward()
        return {"loss": loss}

    captured = capture_step(step, x, warmup=2, blas_workspace=64 * MIB)
    streams, capturing = zip(*backwards, strict=True)
    assert capturing == (False, False, True)
    assert len({*streams, id(None)}) == 2
    assert cuda.workspace == 64 * MIB
    assert x.grad is None
    assert captured.inputs[0].grad.tolist() == [2, 2, 2]
    assert not captured.outputs["loss"].requires_grad


def test_capture_replay_copies_inputs_and_never_broadcasts_or_casts(cuda):
    captured = capture_step(torch.neg, torch.zeros(2))
    assert captured(torch.ones(2)) is captured() is captured.outputs
    for wrong in ([torch.ones(1)], [torch.ones(2).double()], [torch.ones(2)] * 2, [1.0]):
        with pytest.raises(ValueError, match="captured for"):
            captured(*wrong)
    assert (captured.inputs[0].tolist(), cuda.replays) == ([1, 1], 2)


def needing(cuda, size, message=EXHAUSTED):
    def step():
        if cuda.workspace < size:
            raise RuntimeError(message)

    return step


def test_capture_doubles_an_exhausted_workspace_up_to_a_limit(cuda):
    for other in ("shape mismatch", "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(h)`"):
        with pytest.raises(RuntimeError) as raised:
            capture_step(needing(cuda, 100 * MIB, other))
        assert (str(raised.value), cuda.workspace) == (other, 32 * MIB)
    capture_step(needing(cuda, 100 * MIB), blas_workspace=MIB)
    assert cuda.workspace == 128 * MIB
    with pytest.raises(CaptureError, match="still fails with a workspace of 4 GiB"):
        capture_step(needing(cuda, 1 << 40))


def test_capture_names_the_variable_where_torch_cannot_resize(cuda, monkeypatch):
    monkeypatch.delattr(torch.backends.cuda, "cublas_workspace_size")
    capture_step(lambda: None, blas_workspace=128 * MIB)
    with pytest.raises(CaptureError, match="CUBLAS_WORKSPACE_CONFIG=:262144:1"):
        capture_step(needing(cuda, 200 * MIB))


def test_capture_warns_of_the_determinism_setting_on_an_mi300(cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with pytest.warns(UserWarning, match="on gfx942 from 128 MiB to 32 MiB"):
        capture_step(lambda: None)


def test_capture_refuses_bad_input_before_running_the_step():
    with pytest.raises((CaptureError, ValueError), match="GPU"):
        capture_step(pytest.fail, torch.ones(1))
    with pytest.raises(TypeError, match="input 0 must be a tensor, not int"):
        capture_step(pytest.fail, 1)
    with pytest.raises(ValueError, match="warmup must be at least 1"):
        capture_step(pytest.fail, warmup=0)


@pytest.mark.gpu
def test_capture_on_a_gpu_replays_a_gemm_on_another_stream():
    a, b = torch.randn(2, 512, 512, device="cuda")
    product = capture_step(torch.mm, a, a, blas_workspace=32 * MIB)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        result = product(a, b)
    torch.cuda.synchronize()
    torch.testing.assert_close(result, a @ b)


@pytest.mark.gpu
def test_capture_on_a_gpu_trains_like_eager_in_flat_memory():
    layers = torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 8)
    model = torch.nn.Sequential(*layers).cuda()
    reference = copy.deepcopy(model)

    def training(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    first, *batches = torch.randn(6, 32, 64, device="cuda")
    replayed, eager = capture_step(training(model), first, warmup=1), training(reference)
    eager(first)
    for batch in batches:
        torch.testing.assert_close(replayed(batch), eager(batch))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    before = torch.cuda.memory_allocated()
    for _ in range(20):
        replayed()
    assert torch.cuda.memory_allocated() == before
