"""enable() inside torch.compile with its default backend."""

import pytest
import torch
import torch.nn.functional as F
from kernel_testing import counted
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import lanewise_kernels.torch as lw


@pytest.fixture(autouse=True, scope="module")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, config.patch(compile_threads=1):
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    yield
    lw.disable()


def served(run):
    before = lw.stats()
    result = run()
    after = {
        name: calls["cpu"] - before.get(name, {"cpu": 0})["cpu"]
        for name, calls in lw.stats().items()
    }
    return result, {name: calls for name, calls in after.items() if calls}


def every_scatter(tables, index, rows):
    first, second, third = tables
    gathered = first[index] + second.index_select(0, index) + F.embedding(index, third, 2)
    spread = index[:, None].expand_as(rows)
    return gathered, torch.zeros_like(first).scatter_add(0, spread, rows)


def test_every_scatter_is_routed_in_one_graph_for_all_sizes():
    compiled = torch.compile(every_scatter, fullgraph=True, dynamic=True)

    def run(count):
        tables = [torch.zeros(3, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        index, rows = torch.arange(count) % 2 + 1, torch.ones(count, 8, dtype=torch.bfloat16)
        gathered, sums = compiled(tables, index, rows)
        return [t[:, 0].tolist() for t in (*torch.autograd.grad(gathered, tables, rows), sums)]

    lw.enable()
    for count, stance in ((6, "default"), (2048, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            result, calls = served(lambda count=count: run(count))
        whole, padded = [0, count / 2, count / 2], [0, count / 2, 0]
        assert result == [whole, whole, padded, whole]
        assert calls == dict.fromkeys(("index_put", "index_add", "embedding", "scatter_add"), 1)


def add_ones(dest, index):
    return dest.index_put_((index,), dest.new_ones(()), True)


def histogram():
    return torch.zeros(2, dtype=torch.float16), torch.zeros(4096, dtype=torch.long)


def test_no_cache_serves_code_of_the_other_setting(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # Other tests compile `add_ones`.
    compiled = torch.compile(add_ones)

    def is_ours():
        result, calls = served(lambda: compiled(*histogram()))
        assert result[0] == 4096 or not calls
        return bool(calls)

    for from_disk in (False, True):
        torch.compiler.reset()
        counters.clear()
        assert not is_ours()
        with lw.enabled():
            assert is_ours()
        with lw.enabled(exclude="index_put"):
            assert not is_ours()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert not is_ours()
            with lw.enabled():
                assert is_ours()
        assert counters["inductor"]["fxgraph_cache_hit"] == 3 * from_disk


def test_a_write_in_place_stays_in_place():
    lw.enable()
    dest, index = histogram()
    _, (code,) = run_and_get_code(torch.compile(add_ones), dest, index)
    assert dest.tolist() == [4096, 0]
    assert "accumulate_.default(arg" in code


def test_an_input_that_is_not_written_is_copied():
    lw.enable()
    dest, index = histogram()
    result = torch.compile(lambda x, i: x.index_add(0, i, x.new_ones(len(i)), alpha=2))(dest, index)
    assert (dest.tolist(), result.tolist()) == ([0, 0], [8192, 0])


def test_what_inductor_keeps_is_reported_and_the_users_pass_still_runs():
    seen = []

    class Theirs(CustomGraphPass):
        def __call__(self, graph):
            seen.append(graph)

        def uuid(self):
            return None

    lw.enable()
    with counted("index_put") as calls:
        compiled = torch.compile(add_ones, options={"joint_custom_pre_pass": Theirs()})
        assert compiled(torch.zeros(2), torch.zeros(5).long()).tolist() == [5, 0]
    assert (set(calls), bool(seen)) == ({"stock"}, True)  # Torch 2.9 runs the passes twice.
    assert any(row.reason.startswith("left to Inductor: stock is") for row in lw.report().rows)


def like_transformers(logits, labels):
    return F.cross_entropy(logits.float().view(-1, logits.shape[-1]), labels.view(-1))


def shifted_with_a_second_use(logits, labels):
    wide = logits.float()
    loss = F.cross_entropy(wide[:, :-1].contiguous().flatten(0, 1), labels[:, 1:].flatten())
    return loss + wide.mean()


@pytest.mark.parametrize("loss", [like_transformers, shifted_with_a_second_use])
def test_the_loss_reads_the_half_precision_logits(loss):
    logits = torch.randn(2, 33, 1200, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(1200, (2, 33))

    def step(function):
        result = function(logits, labels)
        return result, torch.autograd.grad(result * 1024, logits)

    with lw.enabled():
        result, codes = run_and_get_code(step, torch.compile(loss, fullgraph=True))
    assert_close(result, step(loss))
    assert any(row.dtype == "bfloat16" and row.largest[1:] == (1200,) for row in lw.report().rows)
    allocations = [
        line for code in codes for line in code.splitlines() if "empty_strided_cpu((" in line
    ]
    assert not [line for line in allocations if "1200" in line and "float32" in line]
    assert "lanewise.cross_entropy_backward" in codes[1]


def test_the_losses_are_routed_under_checkpointing_and_autocast():
    def losses(x, target):
        with torch.autocast("cpu"):
            return F.cross_entropy(x, target) + F.nll_loss(x.float(), target)

    def step(function):
        loss = function(x, target)
        return loss, torch.autograd.grad(loss, x)

    def checkpointed(x, target):
        return torch.utils.checkpoint.checkpoint(losses, x, target, use_reentrant=False)

    x, target = torch.randn(7, 5, dtype=torch.bfloat16, requires_grad=True), torch.arange(7) % 5
    step(torch.compile(losses, backend="aot_eager"))  # The compiler has now seen stock's kernels.
    with lw.enabled():
        result, calls = served(
            lambda: step(torch.compile(checkpointed, fullgraph=True, dynamic=True))
        )
    assert set(calls) == {"cross_entropy", "nll_loss"}
    assert_close(result, step(losses))


@pytest.mark.parametrize("function", ["routed", "cross_entropy", "index_add"])
def test_compiled_autograd(function):
    x, target = torch.randn(40, 8, dtype=torch.bfloat16, requires_grad=True), torch.zeros(40).long()
    ours, stock = {
        "routed": [lambda: F.cross_entropy(x, target)] * 2,
        "cross_entropy": [lambda m=m: m.cross_entropy(x, target) for m in (lw, F)],
        "index_add": [lambda m=m: m.index_add(x, 0, target, x).sum() for m in (lw, torch)],
    }[function]
    (expected,) = torch.autograd.grad(stock(), x)
    with lw.enabled(), torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="aot_eager")(ours())
    assert_close(x.grad, expected, atol=2e-3, rtol=2e-2)


def test_an_expanded_destination_gets_rows_of_its_own():
    def add(start, index, source):
        dest = start.expand(3, 8)
        return dest.index_add(0, index, source), dest.index_put((index,), source, True)

    lw.enable()
    inputs = torch.zeros(8).half(), torch.arange(30) % 3, torch.ones(30, 8).half()
    results, calls = served(lambda: torch.compile(add)(*inputs))
    assert [result.unique().tolist() for result in results] == [[10], [10]]
    assert calls == {"index_add": 1, "index_put": 1}


@pytest.mark.skipif(torch.__version__ < "2.10", reason="stock cannot compile this loss either")
def test_sizes_that_depend_on_the_data_compile():
    def pool(x, index, keep):
        x, index, zeros = x[keep], index[keep], x.new_zeros(5, 8)
        spread = index[:, None].expand(-1, 8)
        pooled = zeros.scatter_reduce(0, spread, x, "amax") + zeros.scatter_add(0, spread, x)
        return pooled.index_add(0, index, x).sum() + F.cross_entropy(x, index)

    inputs = torch.randn(40, 8, requires_grad=True), torch.randint(5, (40,)), torch.rand(40) > 0.5
    expected = pool(*inputs)
    lw.enable()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        result = torch.compile(pool, fullgraph=True)(*inputs)
    assert_close(*((each, torch.autograd.grad(each, inputs[0])) for each in (result, expected)))


def test_a_tensor_that_inductor_keeps_inside_the_destination_is_not_written():
    def add(x, index):
        part = x.exp()
        sums = torch.cat([x.cos(), part]).index_add(0, index, x @ x)
        return sums, (part @ sums[4:]).sum() + part

    inputs = torch.randn(4, 4), torch.tensor([5, 5, 6, 0])
    with lw.enabled(), lw.use_backend("cpu"):
        results, calls = served(lambda: torch.compile(add)(*inputs))
    assert calls == {"index_add": 1}
    assert_close(results, add(*inputs))
