"""``lw.fuse`` on PyTorch Geometric's layers."""

import copy
import pickle

import pytest
import torch
from kernel_testing import counted
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import lanewise_kernels.torch as lw

NODES = 30
LAYERS = {
    "gcn": lambda: pyg.GCNConv(6, 5),
    "gcn-reversed": lambda: pyg.GCNConv(6, 5, normalize=False, flow="target_to_source"),
    "sage-mean": lambda: pyg.SAGEConv(6, 5),
    "sage-max": lambda: pyg.SAGEConv(6, 5, aggr="max"),
    "gin": lambda: pyg.GINConv(torch.nn.Linear(6, 5), train_eps=True),
    "gat": lambda: pyg.GATConv(6, 5, heads=3, dropout=0.3, edge_dim=1),
}


def graph(nodes=NODES):
    return torch.randn(nodes, 6), torch.randint(nodes - 2, (2, 200))


def step(model, x, *rest, **options):
    torch.manual_seed(1)
    leaves = [t for t in (*(x if isinstance(x, tuple) else [x]), *rest) if t is not None]
    leaves = [t.requires_grad_() for t in leaves if t.is_floating_point()]
    out = model(x, *rest, **options)
    inputs = [*leaves, *model.parameters()]
    return out, torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)


def assert_fused_like_stock(stock, *args, ran_on="cpu", **options):
    fused = copy.deepcopy(stock)
    assert lw.fuse(fused).changed
    with counted("gather_reduce") as calls:
        actual = step(fused, *args, **options)
    assert set(calls) == {ran_on}
    torch.testing.assert_close(actual, step(stock, *args, **options), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_a_fused_layer_gives_stocks_output_and_gradients(name):
    weights = [torch.rand(200)] if name.startswith(("gcn", "gat")) else []
    assert_fused_like_stock(LAYERS[name](), *graph(), *weights)


@pytest.mark.parametrize(
    ("flow", "ran_on"), [("source_to_target", "cpu"), ("target_to_source", "stock")]
)
@pytest.mark.parametrize("layer", [pyg.SAGEConv, pyg.GATConv])
def test_bipartite_graphs(layer, flow, ran_on):
    edges, x = torch.randint(10, (2, 50)), (torch.randn(12, 6), torch.randn(20, 6))
    options = {"root_weight": False} if layer is pyg.SAGEConv else {}
    assert_fused_like_stock(layer((6, 6), 5, flow=flow, **options), x, edges, ran_on=ran_on)


def test_stated_sizes_batches_of_features_edge_index_objects_and_no_edges():
    x, edges = graph()
    assert_fused_like_stock(LAYERS["sage-mean"](), (x, None), edges, size=(NODES, 40))
    assert_fused_like_stock(LAYERS["gcn"](), torch.randn(4, NODES, 6), edges)
    for name in ("gin", "gat"):
        assert_fused_like_stock(LAYERS[name](), x, EdgeIndex(edges, sparse_size=(NODES, NODES)))
    assert_fused_like_stock(LAYERS["sage-max"](), x, edges[:, :0])


def test_attention_uses_our_softmax_and_can_still_be_returned():
    stock, (x, edges) = LAYERS["gat"]().eval(), graph()
    lw.fuse(fused := copy.deepcopy(stock))
    with counted("segment_softmax") as calls:
        actual = fused(x, edges, return_attention_weights=True)
    torch.testing.assert_close(actual, stock(x, edges, return_attention_weights=True))
    assert calls == {"cpu": 1}


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_matrix_goes_to_the_library():
    x, edges = graph()
    matrix = torch.sparse_coo_tensor(edges, torch.ones(200), (NODES, NODES)).coalesce()
    stock = LAYERS["gin"]()
    lw.fuse(fused := copy.deepcopy(stock))
    with counted("gather_reduce") as calls:
        assert torch.equal(fused(x, matrix), stock(x, matrix))
    assert calls == {"stock": 1}


def test_a_hook_that_is_added_later_sees_the_messages():
    lw.fuse(layer := LAYERS["sage-mean"]())
    seen = []
    layer.register_message_forward_hook(lambda _, inputs, messages: seen.append(messages.shape))
    layer(*graph())
    assert seen == [(200, 6)]


def test_bad_graphs_are_refused():
    lw.fuse(layer := LAYERS["sage-mean"]())
    x, edges = graph()
    with pytest.raises(ValueError, match="expected size 7"):
        layer(x, edges, size=(7, NODES))
    edges[0, 3] = NODES
    with pytest.raises(IndexError, match="source index 30 is out of bounds for size 30"):
        layer(x, edges)


class Doubling(pyg.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


class Renamed(pyg.SAGEConv):
    pass


def test_fuse_says_what_it_changed_and_left_and_touches_no_state():
    layers = {"own": Doubling(6, 5), "plain": Renamed(6, 5), "other": pyg.GraphConv(6, 5)}
    model = torch.nn.ModuleDict(layers | {"std": pyg.SAGEConv(6, 5, aggr="std")})
    before = model.state_dict(keep_vars=True)
    fused = lw.fuse(model)
    assert fused.changed == {"plain": "Renamed uses gather_reduce (mean)"}
    assert fused.left == {
        "own": "Doubling has its own message",
        "other": "GraphConv is not a GCN, GraphSAGE, GIN or GAT layer",
        "std": "it aggregates with StdAggregation",
    }
    assert lw.fuse(model) == fused
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_independent(clone):
    lw.fuse(layer := LAYERS["gat"]().eval())
    inputs = *graph(), torch.rand(200)
    expected, twin = layer(*inputs), clone(layer)
    layer.train().att_edge.data.zero_()
    with counted("gather_reduce") as calls:
        assert torch.equal(twin(*inputs), expected)
    assert calls == {"cpu": 1}


def test_a_fused_model_compiles_whole():
    model, (x, edges) = pyg.GAT(6, 8, 2, heads=2, add_self_loops=False), graph()
    expected = step(model, x, edges)
    lw.fuse(model)
    with counted("gather_reduce") as calls, counted("segment_softmax") as softmaxes:
        actual = step(torch.compile(model, backend="aot_eager", fullgraph=True), x, edges)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert calls == softmaxes == {"cpu": 2}


def test_a_fused_layer_can_be_scripted():
    lw.fuse(layer := LAYERS["gcn"]())
    inputs = graph()
    torch.testing.assert_close(torch.jit.script(layer)(*inputs), layer(*inputs))
