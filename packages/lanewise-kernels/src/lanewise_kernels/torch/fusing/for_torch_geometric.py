"""Make PyTorch Geometric's layers pass their messages with ``gather_reduce``.

A layer gets a ``propagate`` of its own, which is how that library itself switches between two, and
GAT also an ``edge_update``. Its class, parameters and ``forward`` stay as they are.
"""

import types
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import GATConv, GCNConv, GINConv, MessagePassing, SAGEConv, aggr

from lanewise_kernels.torch._operator import leaves_python
from lanewise_kernels.torch._report import count_stock
from lanewise_kernels.torch.fusing import Outcome
from lanewise_kernels.torch.segment.functions import gather_reduce, segment_softmax, why_no_kernel

_WEIGHTS = {GCNConv: "edge_weight", SAGEConv: None, GINConv: None, GATConv: "alpha"}
"""Each layer's message is ``x_j``, times this argument of ``propagate``."""
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_STEPS = ("message", "aggregate", "update", "propagate", "edge_update")
_HOOKS = tuple(
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("_pre", "")
)


def adapt(module: Any) -> Outcome | None:
    if not isinstance(module, MessagePassing):
        return None
    layer = next((each for each in _WEIGHTS if isinstance(module, each)), None)
    if layer is None:
        return Outcome(False, f"{type(module).__name__} is not a GCN, GraphSAGE, GIN or GAT layer")
    for step in _STEPS:
        if _has_its_own(module, layer, step):
            return Outcome(False, f"{type(module).__name__} has its own {step}")
    if why := _why_not_this_layer(module):
        return Outcome(False, why)
    module.propagate = _Propagate(module, _WEIGHTS[layer])
    does = f"gather_reduce ({_REDUCTIONS[type(module.aggr_module)]})"
    if layer is GATConv:
        module.edge_update = _Attend(module)
        does = f"segment_softmax and {does}"
    return Outcome(True, f"{type(module).__name__} uses {does}")


def _has_its_own(module: Any, layer: type, step: str) -> bool:
    classes = type(module).__mro__
    for holder in (module, *(each for each in classes if each not in layer.__mro__)):
        method = vars(holder).get(step)
        if method is None or isinstance(method, (_Propagate, _Attend)):
            continue
        # The library writes a `propagate` for each class, in a module that it names after it.
        origin = getattr(method, "__module__", None) or ""
        generated = origin.endswith("_propagate") or origin.startswith("torch_geometric.")
        if not (step == "propagate" and generated):
            return True
    return False


def _why_not_this_layer(module: Any) -> str | None:
    """All of this can change after ``fuse``."""
    if type(module.aggr_module) not in _REDUCTIONS:
        return f"it aggregates with {type(module.aggr_module).__name__}"
    if module.explain:
        return "it is being explained, which needs the messages"
    for name in _HOOKS:
        if getattr(module, name, None):
            return "it has a hook on its message passing"
    return None


class _Propagate:
    """An object and no closure, so that a copied or pickled model gets one of its own."""

    def __init__(self, module: Any, weight: str | None) -> None:
        self.module, self.weight = module, weight

    def __call__(self, edge_index: Any, size: Any = None, **kwargs: Any) -> Any:
        module = self.module
        x: Any = kwargs.get("x")
        senders: Any
        senders, receivers = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, None)
        sending = 0 if module.flow == "source_to_target" else 1
        weight = kwargs.get(self.weight) if self.weight else None
        why = _why_not_this_layer(module) or _why_not_these(edge_index, senders, weight, module)
        if sending and isinstance(x, (tuple, list)) and senders is not receivers:
            why = "the flow of a bipartite graph is reversed"  # Its versions disagree on the sides.
        if not why:
            stated = edge_index.sparse_size() if isinstance(edge_index, EdgeIndex) else size
            nodes = _receivers(stated, sending, senders, receivers, module.node_dim)
            if nodes is not None:
                return self._fused(edge_index, sending, senders, nodes, weight)
            why = "the sizes disagree"
        count_stock("gather_reduce", senders, f"left to {type(module).__name__}: {why}")
        return type(module).propagate(module, edge_index, size=size, **kwargs)

    def _fused(self, edges: Any, sending: int, x: Tensor, nodes: int, weight: Any) -> Tensor:
        edges = edges.as_tensor() if isinstance(edges, EdgeIndex) else edges
        dim, reduce = self.module.node_dim % x.dim(), _REDUCTIONS[type(self.module.aggr_module)]
        x = x.movedim(dim, 0) if dim else x
        out = gather_reduce(
            x, edges[sending], edges[1 - sending], nodes, weight=weight, reduce=reduce
        )
        return out.movedim(0, dim).contiguous() if dim else out


def _why_not_these(edges: Any, x: Any, weight: Any, module: Any) -> str | None:
    if leaves_python():
        return "it is being exported"
    if not isinstance(edges, Tensor) or edges.layout != torch.strided:
        return "the graph is a sparse matrix"
    if edges.dim() != 2 or edges.shape[0] != 2 or edges.dtype not in (torch.int64, torch.int32):
        return "edge_index is not two rows of int64 or int32"
    if not isinstance(x, Tensor) or x.dim() < 2 or x.device != edges.device:
        return "x is not a matrix on the graph's device"
    if weight is None:
        return why_no_kernel(x)
    count = edges.shape[1]
    shapes = [(count, x.shape[1])] if isinstance(module, GATConv) else [(count,), (count, 1)]
    if not isinstance(weight, Tensor) or tuple(weight.shape) not in shapes:
        return "the weights do not match the edges"
    return why_no_kernel(x, weight)


def _receivers(size: Any, sending: int, senders: Tensor, receivers: Any, dim: int) -> int | None:
    """How many there are, unless ``size`` contradicts the features."""
    sent, received = (None, None) if size is None else (size[sending], size[1 - sending])
    if sent is not None and sent != senders.shape[dim]:
        return None
    if isinstance(receivers, Tensor):
        return receivers.shape[dim] if received in (None, receivers.shape[dim]) else None
    return senders.shape[dim] if received is None else received


class _Attend:
    """GAT's own ``edge_update``, with our softmax under the name of the library's."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _edge_update(self.module, *args, **kwargs)


def _softmax(src: Tensor, index: Tensor, ptr: Any = None, num_nodes: int | None = None) -> Tensor:
    as_tensor = getattr(index, "as_tensor", None)  # A row of an EdgeIndex is a subclass.
    return segment_softmax(src, as_tensor() if as_tensor else index, num_nodes)


def _with_our_softmax(function: Any) -> Any:
    # Without the name of the module, in which the compiler would look `softmax` up.
    names = {**function.__globals__, "softmax": _softmax}
    del names["__name__"]
    return types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )


_edge_update = _with_our_softmax(GATConv.edge_update)
