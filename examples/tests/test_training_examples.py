import runpy
from pathlib import Path

import pytest


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / f"{name}.py"))


def assert_same_curve_as_stock(example, operations, **sizes):
    lw, train = example["lw"], example["train"]
    stock, before = train(**sizes), lw.stats()
    backend = "triton" if example["DEVICE"] == "cuda" else "cpu"
    with lw.enabled(), lw.use_backend(backend):
        ours = train(**sizes)
    assert ours == pytest.approx(stock, rel=1e-4)
    assert ours[-1] < ours[0]
    for operation in operations:
        assert lw.stats()[operation][backend] > before.get(operation, {}).get(backend, 0)


def test_graph_network():
    operations = ["index_add", "scatter_add", "cross_entropy"]
    script = example("train_graph_network")
    assert_same_curve_as_stock(script, operations, nodes=2000)
    before = script["lw"].stats().get("gather_reduce")
    fused, stock = (script["train"](nodes=2000, fuse=fuse) for fuse in (True, False))
    assert fused == pytest.approx(stock, rel=1e-4)
    assert script["lw"].stats()["gather_reduce"] != before


def test_language_model():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    script = example("train_language_model")
    try:
        hf_hub_download(script["MODEL"], "config.json")
    except LocalEntryNotFoundError:
        pytest.skip("cannot reach huggingface.co")
    assert_same_curve_as_stock(script, ["embedding", "cross_entropy"], steps=3, length=48)
    before = script["lw"].stats().get("linear_cross_entropy", {})
    fused, stock = (script["train"](steps=2, length=96, fuse=fuse) for fuse in (True, False))
    assert fused == pytest.approx(stock, rel=1e-4)
    after = script["lw"].stats()["linear_cross_entropy"]
    calls = {backend: after[backend] - before.get(backend, 0) for backend in after}
    assert (calls["stock"], sum(calls.values())) == (0, 2)
