"""lanewise_kernels.torch_scatter, against a loop over the entries."""

import itertools
import math

import pytest
import torch
from kernel_testing import dtype_id
from torch.testing import assert_close

import lanewise_kernels.torch as lw
from lanewise_kernels import torch_scatter as ts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

FOLDS = {"sum": sum, "mul": math.prod, "min": min, "max": max, "mean": lambda x: sum(x) / len(x)}
SIZE = 4
# The shapes of src and of the index, and the dimension.
LAYOUTS = [
    ((7,), (7,), 0),
    ((7, 3), (7,), 0),
    ((2, 7, 3), (7,), -2),
    ((2, 7, 3), (2, 7), 1),
    ((7, 3), (7, 3), 0),
]


def case(shape, index_shape, dtype=torch.float64, device="cpu"):
    """With ties, and with segment 2 empty."""
    index = torch.tensor([0, 1, 3])[torch.randint(3, index_shape)]
    return torch.randint(-3, 4, shape).to(device, dtype), index.to(device)


def by_loop(src, index, dim, fold, empty=0):
    """Each segment's result, and the first position that holds it."""
    dim %= src.dim()
    index = index.view([1] * dim + [-1]) if index.dim() == 1 else index
    index = index.view(*index.shape, *[1] * (src.dim() - index.dim())).expand_as(src)
    shape = (*src.shape[:dim], SIZE, *src.shape[dim + 1 :])
    result, first = torch.full(shape, empty, dtype=torch.float64), torch.full(shape, src.shape[dim])
    for at in itertools.product(*map(range, shape)):
        line = (*at[:dim], slice(None), *at[dim + 1 :])
        entries = {e: x for e, x in enumerate(src[line].tolist()) if index[line][e] == at[dim]}
        if entries:
            result[at] = value = fold(list(entries.values()))
            first[at] = next((e for e, x in entries.items() if x == value), 0)
    return result.to(src.device), first.to(src.device)


@pytest.mark.parametrize("reduce", FOLDS)
@pytest.mark.parametrize(("shape", "index_shape", "dim"), LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=dtype_id)
def test_scatter(backend, reduce, shape, index_shape, dim, dtype):
    src, index = case(shape, index_shape, dtype, backend.device)
    exact, first = by_loop(src, index, dim, FOLDS[reduce], empty=int(reduce == "mul"))
    exact = (exact if dtype.is_floating_point else exact.floor()).to(dtype)
    assert_close(ts.scatter(src, index, dim, dim_size=SIZE, reduce=reduce), exact)
    if reduce in ("min", "max"):
        assert_close(getattr(ts, f"scatter_{reduce}")(src, index, dim, None, SIZE), (exact, first))


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("index_shape", [(7,), (2, 7)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32], ids=dtype_id)
def test_segments_and_gathers(reduce, index_shape, dtype):
    src, index = case((*index_shape, 3), index_shape, dtype)
    index, dim = index.sort().values, len(index_shape) - 1
    indptr = torch.searchsorted(index, torch.arange(SIZE + 1).repeat(*index_shape[:-1], 1))
    exact = by_loop(src, index, dim, FOLDS[reduce])[0].to(dtype)
    assert_close(ts.segment_coo(src, index, dim_size=SIZE, reduce=reduce), exact)
    assert_close(ts.segment_csr(src, indptr, torch.full_like(exact, 9), reduce), exact)
    gathered = exact.gather(dim, index[..., None].expand_as(src))
    assert_close([ts.gather_coo(exact, index), ts.gather_csr(exact, indptr)], [gathered] * 2)


def test_pointers_may_leave_entries_out_but_must_be_in_range():
    src = torch.arange(6.0)
    assert_close(ts.segment_max_csr(src, torch.tensor([1, 3, 3, 5]))[1], torch.tensor([2, 6, 4]))
    for bad in ([0, 7], [-1, 2]):
        with pytest.raises(IndexError, match="indptr must lie between 0 and 6"):
            ts.segment_csr(src, torch.tensor(bad))


def test_out_takes_part_and_is_left_alone_by_a_bad_index():
    src, index = torch.tensor([1.0, 5, 2]), torch.tensor([0, 0, 1])
    out = torch.full((3,), 2.0)
    result, positions = ts.scatter_max(src, index, out=out)
    assert (result is out, out.tolist(), positions.tolist()) == (True, [5, 2, 2], [1, 3, 3])
    assert ts.scatter_mean(src, index, out=out).tolist() == [5.5, 4, 2]
    for reduce in FOLDS:
        with pytest.raises((IndexError, RuntimeError), match="3"):
            ts.scatter(src, torch.tensor([0, 1, 3]), out=out, reduce=reduce)
    assert out.tolist() == [5.5, 4, 2]


def test_only_the_first_of_a_tie_gets_the_gradient():
    src = torch.tensor([3.0, 3, 1], requires_grad=True)
    ts.scatter_max(src, torch.tensor([0, 0, 2]))[0].sum().backward()
    assert src.grad.tolist() == [1, 0, 1]


def test_half_precision_does_not_stall_in_either_direction():
    one, index = torch.ones(1, dtype=torch.bfloat16, requires_grad=True), torch.zeros(1024).long()
    before = lw.stats().get("index_add", {}).get("cpu", 0)
    total = ts.scatter_add(ts.gather_coo(one, index), index)
    assert (total.item(), torch.autograd.grad(total, one)[0].item()) == (1024, 1024)
    assert lw.stats()["index_add"]["cpu"] == before + 2


@pytest.mark.parametrize(("shape", "index_shape", "dim"), LAYOUTS)
def test_composites(shape, index_shape, dim):
    _, index = case(shape, index_shape)
    src = torch.randn(shape, dtype=torch.float64)
    options = {"dim": dim, "dim_size": SIZE}
    log_sums, _ = by_loop(src, index, dim, lambda x: math.log(sum(map(math.exp, x))))
    spreads, _ = by_loop(src, index, dim, lambda x: float(torch.tensor(x).std()) if x[1:] else 0)
    assert_close(ts.scatter_logsumexp(src, index, **options), log_sums)
    assert_close(ts.scatter_std(src, index, **options), spreads, rtol=1e-5, atol=1e-7)
    log_p = src - log_sums.gather(dim, ts.utils.broadcast(index, src, dim))
    assert_close(ts.scatter_log_softmax(src, index, **options), log_p)
    assert_close(ts.scatter_softmax(src, index, **options), log_p.exp())


def call_of(name):
    src = torch.randn(4 if "gather" in name else 7, 2, dtype=torch.float64, requires_grad=True)
    index = torch.tensor([0, 2, 5, 5, 7] if "csr" in name else [0, 0, 1, 1, 1, 3, 3])
    return getattr(ts, name), src, (index, 0) if "scatter" in name else (index,)


@pytest.mark.torchscript
@pytest.mark.parametrize("name", ts.__all__)
def test_every_function_scripts(name):
    function, src, rest = call_of(name)
    assert_close(torch.jit.script(function)(src, *rest), function(src, *rest))


@pytest.mark.parametrize("name", ts.__all__)
def test_every_function_has_the_right_gradient(name):
    function, src, rest = call_of(name)
    assert torch.autograd.gradcheck(lambda x: function(x, *rest), src)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_nothing_to_reduce(reduce):
    src, index = torch.zeros(0, 2, requires_grad=True), torch.zeros(0).long()
    result = ts.scatter(src, index, 0, dim_size=3, reduce=reduce)
    assert (result.tolist(), result.requires_grad) == ([[0, 0]] * 3, True)
    assert ts.scatter(src, index, 0, reduce=reduce).shape == (0, 2)


# The expected values below are those of torch_scatter 2.1.2.


def test_ranges_may_overlap():
    src, indptr = torch.arange(12.0).view(2, 6), torch.tensor([[1, 4, 3, 5]])
    assert ts.segment_csr(src, indptr).tolist() == [[6, 0, 7], [24, 0, 19]]
    values, positions = ts.segment_min_csr(src, indptr)
    assert (values.tolist(), positions.tolist()) == ([[1, 0, 3], [7, 0, 9]], [[1, 6, 3]] * 2)
    spread = ts.gather_csr(torch.tensor([1.0, 2, 3]), indptr[0], torch.full((6,), 9.0))
    assert spread.tolist() == [9, 1, 1, 3, 3, 9]


@pytest.mark.parametrize(("name", "sign"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=dtype_id)
def test_a_masked_segment_counts_as_empty(name, sign, dtype):
    src = sign * torch.tensor([1, -math.inf, torch.finfo(dtype).min, -math.inf], dtype=dtype)
    values, positions = getattr(ts, f"scatter_{name}")(src, torch.tensor([0, 1, 1, 2]))
    assert (values.tolist(), positions.tolist()) == ([sign, 0, 0], [0, 4, 4])
    worst = getattr(ts, f"segment_{name}_csr")(src.float(), torch.tensor([3, 4]))[0]
    assert worst.item() == sign * torch.finfo(torch.float32).min


@pytest.mark.parametrize("name", ts.__all__)
def test_an_index_of_floats_is_refused(name):
    with pytest.raises(RuntimeError, match="must be int64 or int32"):
        getattr(ts, name)(torch.ones(2), torch.tensor([0.0, 1.5]))


@pytest.mark.parametrize("name", ["scatter_softmax", "scatter_log_softmax", "scatter_mean"])
def test_a_result_is_contiguous_and_may_be_changed_in_place(name):
    src, index = torch.randn(3, 7, requires_grad=True), torch.tensor([3, 0, 0, 3, 5, 3, 1])
    function = getattr(ts, name)
    slopes = [
        torch.autograd.grad(double(function(src, index)).view(-1)[0], src)
        for double in (lambda x: x.mul_(2), lambda x: 2 * x)
    ]
    assert_close(*slopes)
    assert function(src.detach(), index).is_contiguous()


def test_a_sum_into_out_copies_nothing_and_may_have_no_entries():
    out, src = torch.zeros(50_000, 4), torch.ones(2, 4)
    with torch.profiler.profile(profile_memory=True) as seen:
        assert ts.scatter_add(src, torch.tensor([7, 7]), 0, out) is out
    assert out.sum() == out[7].sum() == 8
    assert max(event.self_cpu_memory_usage for event in seen.events()) < out.nbytes / 10
    nothing = torch.zeros(0, 4, requires_grad=True)
    for reduce in FOLDS:
        result = ts.scatter(nothing, torch.zeros(0).long(), 0, torch.zeros(3, 4), reduce=reduce)
        assert torch.autograd.grad(result.sum(), nothing)[0].shape == (0, 4)


def test_std_leaves_its_squares_in_out_and_composes_with_transforms():
    src, index = torch.tensor([1.0, 4, 1], dtype=torch.float64), torch.zeros(3).long()
    out = torch.zeros(1, dtype=torch.float64)
    assert_close(ts.scatter_std(src, index, out=out)[0], src.std(), rtol=1e-5, atol=0)
    assert out.item() == 6

    def spread(src):
        return ts.scatter_std(src, index, dim_size=1)[0]

    expected = torch.func.hessian(torch.std)(src)
    assert_close(torch.func.hessian(spread)(src), expected, rtol=1e-5, atol=1e-7)
    compiled = torch.compile(spread, fullgraph=True, backend="aot_eager")
    assert_close(compiled(src.requires_grad_()), spread(src))
