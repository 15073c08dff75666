"""``lw.fuse`` on every one of PyTorch Geometric's layers that runs without its extensions."""

import pytest
import torch
from graph_layers import (
    EDGES,
    LAYERS,
    NODES,
    STORED,
    WIDTH,
    fused_copy,
    graph,
    layer_with_inputs,
    step,
    stored,
)
from kernel_testing import counted
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import lanewise_kernels.torch as lw


def assert_like_stock(stock, *args, stores=False, backend="cpu", tolerance=1e-4, **options):
    with lw.use_backend(backend), stored() as reasons, counted("gather_reduce") as calls:
        actual = step(fused_copy(stock), *args, **options)
    expected = step(stock, *args, **options)
    has_nan = isinstance(stock, pyg.PPFConv) and torch.__version__ < "2.10"  # For a self-loop.
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=has_nan)
    assert type(actual[0]) is torch.Tensor
    assert bool(reasons) == stores, reasons
    assert stores or backend in calls


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_gives_stocks_output_and_gradients(name):
    layer, inputs = layer_with_inputs(name, dtype=torch.float64)
    assert_like_stock(layer, *inputs, stores=name in STORED, tolerance=1e-9)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*can be accelerated")
@pytest.mark.parametrize("name", ["GATv2", "GINE", "Graph"])
def test_layers_on_a_gpu(name):
    layer, inputs = layer_with_inputs(name, "cuda")
    assert_like_stock(layer, *inputs, backend="triton")


@pytest.mark.parametrize("name", ["GAT", "GINE", "Transformer", "SAGE"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(name, mode):
    layer, inputs = layer_with_inputs(name)
    fused = fused_copy(layer.eval())
    with mode(), lw.use_backend("cpu"), stored() as reasons, counted("gather_reduce") as calls:
        inputs = [each.clone() for each in inputs]
        assert_close(fused(*inputs), layer(*inputs))
    assert (reasons, calls) == ([], {"cpu": 1})


@pytest.mark.parametrize("name", ["GCN", "GATv2", "GINE"])
def test_autocast(name):
    layer, inputs = layer_with_inputs(name)
    with torch.autocast("cpu"):
        assert_like_stock(layer, *inputs, tolerance=0.3)


@pytest.mark.parametrize("name", ["GATv2", "GINE", "filter"])
def test_second_derivatives_and_batches_of_gradients(name):
    layer, (x, *rest) = layer_with_inputs(name, dtype=torch.float64)

    def derivatives(layer):
        out = layer(x, *rest)
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        several = torch.autograd.grad(
            out, x, torch.stack([out, out**2]), True, is_grads_batched=True
        )
        return several, torch.autograd.grad(slope.square().sum(), [x, rest[1]])

    with lw.use_backend("cpu"):
        assert_close(derivatives(fused_copy(layer)), derivatives(layer))


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("layer", [pyg.SAGEConv, pyg.GATConv])
def test_bipartite_graphs(layer, flow):
    edges, x = torch.randint(10, (2, 50)), (torch.randn(12, 6), torch.randn(20, 6))
    options = {"root_weight": False} if layer is pyg.SAGEConv else {}
    assert_like_stock(layer((6, 6), 5, flow=flow, **options), x, edges)


def test_stated_sizes_batches_of_features_and_other_indices():
    x, edges = (graph()[name] for name in ("x", "edges"))
    assert_like_stock(pyg.SAGEConv(WIDTH, 5), (x, None), edges, size=(NODES, 40))
    batch = torch.randn(2, EDGES, NODES, WIDTH, requires_grad=True)
    for layer in (pyg.GCNConv(WIDTH, 5), pyg.SAGEConv(WIDTH, 5, "max"), pyg.LEConv(WIDTH, 5)):
        assert_like_stock(layer, batch[:, :3], edges)
    assert_like_stock(pyg.SimpleConv(), batch[0], edges)  # As many members as edges.
    for other in (EdgeIndex(edges, sparse_size=(NODES, NODES)), edges.t().contiguous().t()):
        assert_like_stock(pyg.GATConv(WIDTH, 4, 2, add_self_loops=False), x, other)


def test_a_mean_in_half_precision_counts_accurately():
    x, edges = torch.ones(2, 4, dtype=torch.bfloat16), torch.zeros(2, 1000, dtype=torch.long)
    with lw.use_backend("cpu"):
        assert fused_copy(pyg.SimpleConv("mean"))(x, edges).tolist() == [[1] * 4, [0] * 4]


def test_the_zero_that_a_maximum_starts_from_takes_its_share(backend):
    x = torch.tensor([[0.0, 1], [0, 1], [-1, 0]], device=backend.device, requires_grad=True)
    edges = torch.tensor([[0, 1, 2], [0, 0, 1]], device=backend.device)
    fused_copy(pyg.SimpleConv("max"))(x, edges).sum().backward()
    assert_close(x.grad.cpu(), torch.tensor([[1 / 3, 0.5], [1 / 3, 0.5], [1, 0.5]]))


@pytest.mark.gpu
def test_with_torch_scatter_the_first_of_a_tie_gets_the_gradient(monkeypatch):
    monkeypatch.setattr("torch_geometric.typing.WITH_TORCH_SCATTER", True)
    x = torch.tensor([[0.0, 1], [0, 2], [-torch.inf, 3]], device="cuda", requires_grad=True)
    with lw.use_backend("triton"):
        out = fused_copy(pyg.SimpleConv("max"))(x, torch.tensor([[0, 1, 2], [0, 0, 1]]).cuda())
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([[0, 2], [0, 3], [0, 0]], [[1, 0], [0, 1], [0, 1]])


def test_only_large_graphs_are_deferred():
    layer = fused_copy(pyg.GATConv(4, 64, add_self_loops=False))
    for edges, ran_on in ((0, None), (100, "stock"), (10_000, "cpu")):
        with counted("gather_reduce") as calls, counted("segment_softmax") as softmaxes:
            layer(torch.randn(50, 4), torch.randint(50, (2, edges)))
        assert ("cpu" in calls, list(softmaxes)) == (ran_on == "cpu", [ran_on] * bool(edges))


def test_a_device_without_kernels():
    layer, inputs = layer_with_inputs("Transformer", "meta")
    assert fused_copy(layer)(*inputs).shape == (NODES, WIDTH)


def test_the_report_names_who_needed_the_messages():
    layer, inputs = layer_with_inputs("CG")
    with lw.use_backend("cpu"), stored() as reasons:
        fused_copy(layer)(*inputs)
    assert reasons == ["aten.cat.default needed the whole messages of CGConv"]


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("bad", [-1, NODES])
def test_a_bad_graph_gets_the_librarys_error(row, bad):
    layer, (x, edges) = layer_with_inputs("SAGE")
    edges[row, 3] = bad
    with pytest.raises((IndexError, ValueError, RuntimeError)) as expected:
        layer(x, edges)
    with lw.use_backend("cpu"), pytest.raises(expected.type) as actual:
        fused_copy(layer)(x, edges)
    assert str(actual.value) == str(expected.value)


def test_fuse_says_what_it_changed_and_touches_no_state():
    model = torch.nn.ModuleDict({"conv": pyg.GraphConv(6, 5), "other": torch.nn.Linear(6, 5)})
    before = model.state_dict(keep_vars=True)
    fused = lw.fuse(model)
    assert (fused.changed, fused.left) == ({"conv": "GraphConv defers its messages"}, {})
    assert lw.fuse(model) == fused
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
