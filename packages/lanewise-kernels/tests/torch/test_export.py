"""TorchScript and ONNX get torch's own operators, with our accuracy."""

import io
import pickle

import pytest
import torch

import lanewise_kernels.torch as lw

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cross_entropy, self.nll = lw.CrossEntropyLoss(), lw.NLLLoss(reduction="sum")

    def forward(self, x, index):
        y = lw.index_add(x, 0, torch.arange(2), x[:2])
        y = lw.index_put(y, [index], x, True)
        return self.cross_entropy(y, index) + self.nll(y, index)


def inputs():
    return torch.randn(16, 4200), torch.randperm(16)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.torchscript
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript(traced):
    case = inputs()
    converted = torch.jit.trace(Everything(), case) if traced else torch.jit.script(Everything())
    assert "lanewise::" not in str(converted.inlined_graph)
    torch.testing.assert_close(converted(*case), Everything()(*case))


@pytest.mark.torchscript
def test_a_scripted_sum_does_not_stall():
    ones = torch.ones(1024, dtype=torch.bfloat16)
    assert torch.jit.script(lw.index_put_)(ones[:1] * 0, [ones.long() * 0], ones, True) == 1024


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo):
    runtime = pytest.importorskip("onnxruntime")
    case, model, file = inputs(), Everything().eval(), io.BytesIO()
    if dynamo:
        pytest.importorskip("onnxscript")
        file.write(torch.onnx.export(model, case, verbose=False).model_proto.SerializeToString())
    else:
        torch.onnx.export(model, case, file, dynamo=False, opset_version=17)
    session = runtime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), case, strict=True)}
    torch.testing.assert_close(torch.tensor(session.run(None, feeds)[0]), model(*case))


def test_the_names_in_pickled_models_load():
    for module, name in (
        ("loss.functions", "NLLLoss"),
        ("loss.functions", "CrossEntropyLoss"),
        ("head.functions", "LinearCrossEntropyLoss"),
        ("segment.sorted_index", "SortedIndex"),
    ):
        stored = f"clanewise_kernels.torch.{module}\n{name}\n.".encode()
        assert pickle.loads(stored) is getattr(lw, name)
