"""Whether shapes inside a graph depend on the data."""

import numpy as np
import pytest
from migraphx_samples import write

from lanewise_migraphx.model.variation import variation
from lanewise_migraphx.providers.migraphx import MIGraphX
from lanewise_migraphx.records import Placement

BRANCHES = (
    "then_branch = t () => (float[?] p) {{ p = {} }}, "
    "else_branch = e () => (float[?] q) {{ q = Neg(x) }}"
)


def graph(tmp_path, nodes, functions=""):
    text = f"g (float[8] x, int64[1] n, bool flag) => (float[?] y) {{ {nodes} y = Relu(a) }}"
    return write(tmp_path / "m.onnx", text + functions, two=np.array([2]), yes=np.array(True))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = NonZero(x)", "NonZero"),
        ("a = Slice(x, two, n)", "Slice"),
        ("m = Add(n, two) a, b = TopK(x, m)", "TopK"),
        ("a = Tile(x, m) m = Abs(n)", "Tile"),
        ("b = Unique(x) s = Shape(b) a = ConstantOfShape(s)", "ConstantOfShape Unique"),
        ("r = RandomUniform<shape=[8]>() a = NonZero(r)", "NonZero"),
        ("a = ReduceSum(x, n)", "ReduceSum"),
        (f"a = If<{BRANCHES.format('Abs(x)')}>(flag)", "If"),
        (f"a = If<{BRANCHES.format('Expand(x, n)')}>(yes)", "Expand"),
        (f"a = If<{BRANCHES.format('Abs(x)')}>(yes)", ""),
        ("a = Slice(x, two, two)", ""),
        ("s = Shape(x) m = Div(s, two) a = Reshape(x, m)", ""),
        ("a = Gather(x, n)", ""),
    ],
)
def test_what_makes_a_shape_vary(tmp_path, nodes, cause):
    found = variation(graph(tmp_path, nodes))
    assert (sorted(found.causes), ("", "Relu") in found.affected) == (cause.split(), bool(cause))


def test_a_function_is_looked_into(tmp_path):
    function = '<domain: "my", opset_import: ["" : 17]> first (v, k) => (r) { r = Slice(v, k, k) }'
    assert variation(graph(tmp_path, "a = my.first(x, n)", function)).causes == {"Slice"}
    assert not variation(graph(tmp_path, "a = my.first(x, two)", function)).affected


def test_a_program_is_refused_only_if_such_a_shape_can_reach_it(tmp_path):
    path, confuses = graph(tmp_path, "b = Relu(x) a = NonZero(b)"), MIGraphX().confuses
    assert "depend on the data ('NonZero')" in confuses(path, Placement(2, {"NonZero": 1}))
    assert confuses(path, Placement(1, {"NonZero": 1, "Relu": 1}))  # which Relu is not known
    assert confuses(path, Placement(1, {"NonZero": 1, "Relu": 2})) is None
    assert confuses(path, Placement(1, {})) is None
