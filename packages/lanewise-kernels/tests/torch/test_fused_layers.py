"""A fused graph layer is like the plain one in all that a program can do to it or its messages."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from graph_layers import NODES, WIDTH, Custom, fused_copy, graph, layer_with_inputs, step, stored
from kernel_testing import counted
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg

import lanewise_kernels.torch as lw
from lanewise_kernels.segment import cpu


@pytest.fixture(autouse=True)
def _at_every_size(request):
    with lw.use_backend("triton" if request.node.get_closest_marker("gpu") else "cpu"):
        yield


def assert_same(program, layer):
    assert_close(program(fused_copy(layer)), program(layer), rtol=1e-4, atol=1e-4)


def _replica(layer):
    replica = layer._replicate_for_data_parallel()
    replica._parameters, replica._modules = copy.deepcopy((layer._parameters, layer._modules))
    return replica


def _shallow(layer):
    twin = copy.copy(layer)
    twin._parameters = copy.deepcopy(layer._parameters)
    return twin


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, _shallow, _replica, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_a_copy_is_fused_and_independent(clone):
    layer, inputs = layer_with_inputs("GAT")
    lw.fuse(layer.eval())
    expected, twin = layer(*inputs), clone(layer)
    layer.train().att_edge.data.zero_()
    with counted("gather_reduce") as calls:
        assert torch.equal(twin(*inputs), expected)
    assert calls == {"cpu": 1}


def test_a_model_that_an_earlier_release_fused_still_loads():
    model = torch.load(Path(__file__).with_name("graphs_fused_by_603895b.pt"), weights_only=False)
    inputs = [graph()[name] for name in ("x", "edges")]
    plain = pyg.GATConv(WIDTH, 2, heads=2), pyg.SAGEConv(WIDTH, 2, "max")
    for layer, twin in zip(model, plain, strict=True):
        twin.load_state_dict(layer.state_dict())
        with counted("gather_reduce") as calls:
            assert_close(copy.copy(layer)(*inputs), twin(*inputs))
        assert calls == {"cpu": 1}


def test_nothing_outlives_the_layer_and_the_graph(monkeypatch):
    layer, (x, edges) = layer_with_inputs("SAGE")
    made, prepare = [], cpu.prepare
    monkeypatch.setattr(cpu, "prepare", lambda *args: made.append(prepare(*args)) or made[-1])
    gc.disable()
    try:
        lw.fuse(layer)
        loss = layer(x, edges).sum()
        loss.backward()
        sorts = [weakref.ref(each.order.untyped_storage()) for each in made]
        made.clear()
        del edges
        assert [each() for each in sorts] == [None, None]
        weight = weakref.ref(layer.lin_l.weight)
        del layer, loss
        assert weight() is None
    finally:
        gc.enable()


def test_fixed_weights_need_no_copy_of_the_features_for_the_backward():
    layer, (x, edges, weight) = layer_with_inputs("LG")
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), id):
        fused_copy(layer)(x, edges, weight.detach())
    assert shapes
    assert x.shape not in shapes


def test_an_unfused_layer_is_left_alone():
    layer, inputs = layer_with_inputs("GAT")
    fused_copy(layer)(*inputs)
    before = lw.stats()
    layer(*inputs)
    assert lw.stats() == before


HOOKS = {
    "aggregator": lambda layer: layer.aggr_module.register_forward_hook(lambda *a: a[2] * 2),
    "message": lambda layer: layer.register_message_forward_hook(lambda *a: a[2].tanh()),
    "in place": lambda layer: layer.register_message_forward_hook(
        lambda *a: a[2][:9].mul_(2)[0:0].sum() + a[2]
    ),
    "gradient": lambda layer: layer.register_message_forward_hook(
        lambda *a: a[2].register_hook(torch.neg) and None
    ),
    "result": lambda layer: layer.register_aggregate_forward_hook(lambda *a: a[2].mul_(2)),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_run(hook):
    layer, inputs = layer_with_inputs("GCN")
    HOOKS[hook](layer)
    assert_same(lambda layer: step(layer, *inputs), layer)


@pytest.mark.parametrize("name", ["GCN", "Graph", "GINE", "Transformer", "GATv2", "GAT"])
def test_the_gradient_of_a_message_can_be_asked_for_afterwards(name):
    layer, inputs = layer_with_inputs(name)

    def program(layer):
        kept = []

        def keep(_, given, message):
            kept.extend([message, *(v for k, v in sorted(given[0].items()) if k[-2:] == "_j")])

        layer.eval().register_message_forward_hook(keep)
        loss = layer(*inputs).square().sum()
        return torch.autograd.grad(loss, [*kept, inputs[0]]), [each + 0 for each in kept]

    assert_same(program, layer)


@pytest.mark.parametrize("name", ["SAGE max", "GINE", "filter", "weight"])
def test_later_writes_do_not_reach_the_backward(name):
    layer, (x, edges, *rest) = layer_with_inputs(name.split()[0])
    layer = pyg.SAGEConv(WIDTH, WIDTH, "max", root_weight=False) if "max" in name else layer

    def program(layer):
        h, weight = x * 1, torch.nn.Parameter(x.clone())
        h += layer(h, edges, *rest)
        out = layer(h, edges, *rest) + layer(weight, edges, *rest)
        h.data.mul_(-0.5)
        weight.data = torch.empty(0, WIDTH)
        return torch.autograd.grad(out.sum(), [x, *rest])

    assert_same(program, layer)


def test_writes_between_the_gather_and_the_aggregation():
    inputs = graph()

    def program(layer):
        x, w = inputs["x"].detach().clone(), inputs["column"].detach().clone()

        def message(layer, x_i, x_j, w):
            product = x_j * w
            x.data.zero_(), w.data.zero_()
            return product

        layer.formula = message
        return layer(x, inputs["edges"], w)

    with stored() as reasons:
        assert_same(program, Custom(None))
    assert reasons == []


def test_attention_can_be_returned_and_changed():
    layer, inputs = layer_with_inputs("GATv2")
    layer.register_edge_update_forward_hook(lambda *a: a[2].mul_(2))
    assert_same(lambda layer: step(layer, *inputs), layer)
    assert_same(lambda layer: layer(*inputs, return_attention_weights=True), layer)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    layer, inputs = layer_with_inputs("GATv2")

    def program(layer):
        checkpoint(layer, *inputs, use_reentrant=reentrant).square().sum().backward()
        return [each.grad for each in layer.parameters()]

    with stored() as reasons:
        assert_same(program, layer)
    assert reasons == []


class CheckpointsItself(pyg.GATv2Conv):
    def forward(self, x, edges):
        def attend(x):
            alpha = self.edge_updater(edges, x=(x, x), edge_attr=None)
            return self.propagate(edges, x=(x, x), alpha=alpha)

        return checkpoint(attend, attend(x.view(NODES, 2, -1)), use_reentrant=False)


def test_a_checkpoint_inside_a_layer():
    inputs = graph()
    layer = CheckpointsItself(WIDTH, WIDTH // 2, heads=2)
    assert_same(lambda layer: step(layer, inputs["x"], inputs["edges"]), layer)


@pytest.mark.torchscript
def test_transforms_scripts_traces_and_exports():
    layer, (x, edges, attr) = layer_with_inputs("GATv2")
    assert_same(lambda layer: torch.func.jvp(lambda x: layer(x, edges, attr), (x,), (x,)), layer)
    layer, inputs = layer_with_inputs("SAGE")
    fused = fused_copy(layer)
    fused(*inputs)
    assert_close(torch.jit.script(fused)(*inputs), layer(*inputs))
    assert "lanewise::" not in str(
        torch.jit.trace(fused, tuple(inputs), check_trace=False).inlined_graph
    )
    for strict in (False, True):
        exported = torch.export.export(fused, tuple(inputs), strict=strict)
        assert not [node for node in exported.graph.nodes if "lanewise" in str(node.target)]
        assert_close(exported.module()(*inputs), layer(*inputs))


def test_a_method_may_be_called_directly():
    layer, inputs = layer_with_inputs("SAGE")
    with stored() as reasons, counted("gather_reduce") as calls:
        assert_same(lambda layer: layer.forward(*inputs), layer)
    assert (reasons, calls) == ([], {"cpu": 1})


@pytest.fixture
def sorts(monkeypatch):
    from lanewise_kernels.torch.fusing.messages import sorts

    made, prepare = [], sorts.PREPARE
    monkeypatch.setattr(sorts, "PREPARE", lambda *args: made.append(1) or prepare(*args))
    return made


def test_on_a_cpu_layers_and_steps_share_a_sort_until_the_graph_changes(sorts):
    layer, inputs = layer_with_inputs("Transformer")
    for _ in range(2):
        assert_same(lambda layer: step(layer, *inputs), layer)
    assert len(sorts) == 2
    inputs[1].numpy()[1, 7] = NODES - 1
    assert_same(lambda layer: step(layer, *inputs), layer)
    assert len(sorts) == 3


@pytest.mark.gpu
def test_on_a_gpu_a_layer_sorts_each_index_once_in_each_call(sorts):
    layer, inputs = layer_with_inputs("APPNP", "cuda")
    layer.normalize = False
    for calls in (1, 2):
        assert_same(lambda layer: step(layer, *inputs), layer)
        assert len(sorts) == 2 * calls
        inputs[1].data[1, 7] = NODES - 1
