"""PyTorch Geometric's layers with their inputs, some that users write, and how to compare them."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lanewise_kernels.torch as lw

try:
    pyg = pytest.importorskip("torch_geometric.nn")
except AttributeError as error:  # PyG 2.8 needs TorchScript, which torch 2.16 lacks.
    pytest.skip(f"PyG does not import on this torch: {error}", allow_module_level=True)

NODES, EDGES, WIDTH = 30, 200, 8


class Custom(pyg.MessagePassing):
    def __init__(self, message, **options):
        super().__init__(**options)
        self.formula, self.row = message, nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, edge_index, w=None):
        return self.propagate(edge_index, x=x, w=w)

    def message(self, x_i, x_j, w):
        return self.formula(self, x_i, x_j, w)


def graph(device="cpu", dtype=torch.float32):
    """Every kind of input. The last two nodes have no edges, and the first has many."""
    edges = torch.randint(NODES - 2, (2, EDGES))
    edges[:, : EDGES // 4] *= torch.randint(2, (2, EDGES // 4))
    floats = {
        "x": torch.randn(NODES, WIDTH),
        "x0": torch.randn(NODES, WIDTH),
        "stack": torch.randn(NODES, 2, WIDTH),
        "pos": torch.randn(NODES, 3),
        "weight": torch.rand(EDGES) + 0.1,
        "column": torch.randn(EDGES, 1),
        "attr": torch.randn(EDGES, WIDTH),
    }
    integers = {
        "edges": edges,
        "type": torch.randint(2, (EDGES,)),
        "node_type": torch.randint(2, (NODES,)),
    }
    inputs = {name: each.to(device, dtype).requires_grad_() for name, each in floats.items()}
    return inputs | {name: each.to(device) for name, each in integers.items()}


def _linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs)


W, PLAIN, WEIGHTED, FEATURED = WIDTH, "x edges", "x edges weight", "x edges attr"
NEVER_STORED = {
    "AGNN": (pyg.AGNNConv, PLAIN),
    "APPNP": (lambda: pyg.APPNP(3, 0.1), WEIGHTED),
    "ARMA": (lambda: pyg.ARMAConv(W, W, num_stacks=2, num_layers=2), PLAIN),
    "AntiSymmetric": (lambda: pyg.AntiSymmetricConv(W, num_iters=2), PLAIN),
    "Cheb": (lambda: pyg.ChebConv(W, W, 3), PLAIN),
    "ClusterGCN": (lambda: pyg.ClusterGCNConv(W, W), PLAIN),
    "DirGNN": (lambda: pyg.DirGNNConv(pyg.GCNConv(W, W)), PLAIN),
    "EG": (lambda: pyg.EGConv(W, W, ["symnorm", "max", "mean"], num_heads=2), PLAIN),
    "FA": (lambda: pyg.FAConv(W), "x x0 edges"),
    "GAT": (lambda: pyg.GATConv(W, 4, heads=3, dropout=0.3, edge_dim=W), FEATURED),
    "GATv2": (lambda: pyg.GATv2Conv(W, 4, heads=3, edge_dim=W), FEATURED),
    "GCN": (lambda: pyg.GCNConv(W, 5), WEIGHTED),
    "GCN2": (lambda: pyg.GCN2Conv(W, 0.1), "x x0 edges"),
    "GIN": (lambda: pyg.GINConv(_linear(), train_eps=True), PLAIN),
    "GINE": (lambda: pyg.GINEConv(_linear(), edge_dim=W), FEATURED),
    "GPS": (lambda: pyg.GPSConv(W, pyg.GINConv(_linear()), norm=None), PLAIN),
    "GatedGraph": (lambda: pyg.GatedGraphConv(W, 2), WEIGHTED),
    "Graph": (lambda: pyg.GraphConv(W, W, aggr="max"), WEIGHTED),
    "Hypergraph": (lambda: pyg.HypergraphConv(W, W), PLAIN),
    "LE": (lambda: pyg.LEConv(W, W), WEIGHTED),
    "LG": (pyg.LGConv, WEIGHTED),
    "MF": (lambda: pyg.MFConv(W, W), PLAIN),
    "MixHop": (lambda: pyg.MixHopConv(W, W), PLAIN),
    "PDN": (lambda: pyg.PDNConv(W, W, W, 4), FEATURED),
    "RGCN": (lambda: pyg.RGCNConv(W, W, 2), "x edges type"),
    "SAGE": (lambda: pyg.SAGEConv(W, 5), PLAIN),
    "SG": (lambda: pyg.SGConv(W, W, 2), WEIGHTED),
    "SSG": (lambda: pyg.SSGConv(W, W, 0.1, 2), PLAIN),
    "Signed": (lambda: pyg.SignedConv(W, W, True), "x edges edges"),
    "Simple": (lambda: pyg.SimpleConv("min"), PLAIN),
    "SuperGAT": (lambda: pyg.SuperGATConv(W, 4, heads=2).eval(), PLAIN),
    "TAG": (lambda: pyg.TAGConv(W, W), PLAIN),
    "Transformer": (lambda: pyg.TransformerConv(W, 4, heads=2, edge_dim=W), FEATURED),
    "WLContinuous": (pyg.WLConvContinuous, WEIGHTED),
}
STORED = {
    "CG": (lambda: pyg.CGConv(W, W), FEATURED),
    "DNA": (lambda: pyg.DNAConv(W, heads=2), "stack edges"),
    "Edge": (lambda: pyg.EdgeConv(_linear(2 * W)), PLAIN),
    "FastRGCN": (lambda: pyg.FastRGCNConv(W, W, 2), "x edges type"),
    "FeaSt": (lambda: pyg.FeaStConv(W, W, 2), PLAIN),
    "FiLM": (lambda: pyg.FiLMConv(W, W), PLAIN),
    "GEN": (lambda: pyg.GENConv(W, W, learn_t=True, norm=None), FEATURED),
    "GMM": (lambda: pyg.GMMConv(W, W, 1, 2), "x edges column"),
    "General": (lambda: pyg.GeneralConv(W, W, attention=True), PLAIN),
    "HEAT": (lambda: pyg.HEATConv(W, W, 2, 2, 2, W, 2), "x edges node_type type attr"),
    "NN": (lambda: pyg.NNConv(W, 2, _linear(W, 2 * W)), FEATURED),
    "PNA": (lambda: pyg.PNAConv(W, W, ["mean", "max"], ["identity"], torch.ones(4)), PLAIN),
    "PPF": (lambda: pyg.PPFConv(_linear(W + 4), add_self_loops=False), "x pos pos edges"),
    "PointGNN": (lambda: pyg.PointGNNConv(_linear(W, 3), _linear(W + 3), _linear()), "x pos edges"),
    "PointNet": (lambda: pyg.PointNetConv(_linear(W + 3)), "x pos edges"),
    "PointTransformer": (lambda: pyg.PointTransformerConv(W, W), "x pos edges"),
    "RGAT": (lambda: pyg.RGATConv(W, W, 2), "x edges type"),
    "ResGated": (lambda: pyg.ResGatedGraphConv(W, W), PLAIN),
}


def _custom(formula, inputs=PLAIN, **options):
    return lambda: Custom(formula, **options), inputs


def _dot(layer, x_i, x_j, w):
    return x_j * (F.leaky_relu(x_i + x_j + w, 0.3) * x_i).sum(-1, keepdim=True)


WRITTEN_BY_USERS = {
    "weight": _custom(lambda _, x_i, x_j, w: x_j * w, "x edges column"),
    "filter": _custom(lambda _, x_i, x_j, w: w * x_j, FEATURED, aggr="mean"),
    "product": _custom(lambda _, x_i, x_j, w: (x_i - x_j) * x_i),
    "row": _custom(lambda layer, x_i, x_j, w: 2 * x_j * layer.row / 3),
    "leaky": _custom(lambda _, i, j, w: F.leaky_relu(j + i) * w, "x edges column", aggr="mean"),
    "dot": _custom(_dot, FEATURED),
    "filtered dot": _custom(lambda _, x_i, x_j, w: x_j * (x_i * w).sum(1)[:, None], FEATURED),
}
LAYERS = NEVER_STORED | STORED | WRITTEN_BY_USERS


def layer_with_inputs(name, device="cpu", dtype=torch.float32):
    make, names = LAYERS[name]
    inputs = graph(device, dtype)
    return make().to(device, dtype), [inputs[each] for each in names.split()]


def step(model, *args, **options):
    """The output, and the gradient of everything."""
    torch.manual_seed(1)
    out = model(*args, **options)
    given = [t for each in args for t in (each if isinstance(each, tuple) else [each])]
    leaves = [t for t in (*given, *model.parameters()) if t is not None and t.requires_grad]
    upstream = torch.linspace(-1, 2, out.numel()).view(out.shape).to(out)
    return out, torch.autograd.grad(out, leaves, upstream, materialize_grads=True)


def fused_copy(layer):
    fused = copy.deepcopy(layer)
    assert lw.fuse(fused).changed
    return fused


@contextmanager
def stored():
    """Gives a list, which at the end holds the report's reasons for storing messages."""

    def reasons():
        rows = lw.report().rows
        return {
            (row.reason, row.dtype): row.calls
            for row in rows
            if "the messages" in row.reason or "whole messages" in row.reason
        }

    found, before = [], reasons()
    yield found
    found += [key[0] for key, calls in reasons().items() if calls != before.get(key)]
