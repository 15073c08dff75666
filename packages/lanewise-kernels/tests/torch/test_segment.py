"""The segment functions inside torch: errors, derivatives, transforms and compilation."""

import copy
import pickle

import pytest
import torch
from kernel_testing import counted
from segment_testing import by_loop, skewed_index, softmax_by_loop, with_gradients
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

import lanewise_kernels.torch as lw
from lanewise_kernels import native
from lanewise_kernels.prepared import forget
from lanewise_kernels.torch.segment import portable

SIZE = 5
TARGET, SOURCE = torch.tensor([3, 0, 3, 1, 3, 0, 1]), torch.tensor([2, 2, 0, 5, 1, 6, 4])
EXPANDED = TARGET[:, None].expand(7, 4)


def functions(library):
    """Each takes a (7, 4) tensor and a (7, 2) one."""
    by_name = {"softmax": lambda x, w: library.segment_softmax(x, TARGET, SIZE) * w[:, :1]}
    for name, torchs in (("mean", "mean"), ("max", "amax")):
        by_name[f"segment-{name}"] = lambda x, w, r=name: library.segment_reduce(
            x * w[:, :1], TARGET, SIZE, reduce=r
        )
        by_name[f"gather-{name}"] = lambda x, w, r=name: library.gather_reduce(
            x.view(7, 2, 2), SOURCE, TARGET, SIZE, weight=w, reduce=r
        )
        for own in (True, False):
            by_name[f"scatter-{name}-{own}"] = lambda x, w, r=torchs, own=own: (
                library.scatter_reduce_(w[:SIZE].repeat(1, 2), 0, EXPANDED, x, r, include_self=own)
            )
    return by_name


OURS, PLAIN = functions(lw), functions(portable)
each_function = pytest.mark.parametrize("name", OURS)


def inputs():
    return [torch.randn(7, width, dtype=torch.float64, requires_grad=True) for width in (4, 2)]


@each_function
def test_first_and_second_derivatives_in_both_modes(name):
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(OURS[name], inputs(), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(OURS[name], inputs(), check_fwd_over_rev=True, **options)


@each_function
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms(name):
    x, w = (each.detach() for each in inputs())

    def results(function):
        def loss(x, w):
            return function(x, w).sin().sum()

        return (
            jacrev(function, (0, 1))(x, w),
            jacfwd(function, (0, 1))(x, w),
            hessian(loss)(x, w),
            vmap(grad(loss, (0, 1)))(torch.stack([x, -x]), torch.stack([w, 2 * w])),
        )

    assert_close(results(OURS[name]), results(PLAIN[name]))


def test_vmap_over_indices():
    x, indices = torch.randn(7, 3), torch.stack([TARGET, TARGET.flip(0)])
    actual = vmap(lambda index: lw.gather_reduce(x, index, index, SIZE, reduce="min"))(indices)
    assert_close(actual, torch.stack([by_loop(x[i], i, SIZE, "min") for i in indices]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_everything_compiles_whole(dynamic):
    prepared = lw.SortedIndex(SOURCE, 7)

    def everything(x, w):
        inside = lw.SortedIndex(TARGET, SIZE)
        parts = [OURS[name](x, w) for name in ("softmax", "gather-max", "scatter-max-False")]
        parts.append(lw.gather_reduce(x, prepared, inside, reduce="mean"))
        return torch.cat([part.flatten() for part in parts])

    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    arguments = inputs()
    with counted("gather_reduce") as calls:
        actual = with_gradients(compiled, arguments)
    assert calls == {"cpu": 2}
    assert_close(actual, with_gradients(everything, arguments))


@pytest.mark.torchscript
def test_torchscript_gets_torchs_own_operators():
    def everything(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        y = lw.segment_softmax(x, index, 5)
        y = lw.gather_reduce(y, index, index, 7, weight=x[:, 0], reduce="max")
        y = lw.scatter_reduce(y, 0, index[:, None], x, "amin", include_self=False)
        return lw.segment_reduce(y, index, reduce="mean")

    x = torch.randn(7, 3)
    assert_close(torch.jit.script(everything)(x, TARGET), everything(x, TARGET))


@each_function
def test_without_the_core_torch_gives_the_same(name, request, monkeypatch):
    arguments = inputs()
    expected = with_gradients(OURS[name], arguments)
    monkeypatch.setattr(native, "WHY_MISSING", "it was not built")
    forget()
    request.addfinalizer(forget)
    assert_close(with_gradients(OURS[name], arguments), expected)


def test_an_index_that_torch_sorted_serves_the_core(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(native, "WHY_MISSING", "it was not built")
        forget()
        prepared = lw.SortedIndex(TARGET, SIZE)
        with pytest.raises(IndexError, match="index 3 is out of bounds for size 3"):
            lw.SortedIndex(TARGET, 3)
    forget()
    x = torch.randn(7, 3)
    assert_close(lw.segment_softmax(x, prepared), softmax_by_loop(x, TARGET))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_integers_go_to_torch_and_are_counted(reduce):
    src = torch.arange(-9, -2)
    with counted("segment_reduce") as calls:
        actual = lw.segment_reduce(src, lw.SortedIndex(TARGET, SIZE), reduce=reduce)
    assert torch.equal(actual, by_loop(src, TARGET, SIZE, reduce))
    assert calls == {"stock": 1}


def test_a_maximum_of_zero_keeps_its_whole_gradient():
    for library in (lw, portable):
        function = lambda x, library=library: library.segment_reduce(x, TARGET[:1], reduce="max")  # noqa: E731
        assert with_gradients(function, [torch.zeros(1)])[1].item() == 1


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_sorted_index_owns_its_values(dtype):
    index, x = TARGET.to(dtype, copy=True).sort().values, torch.randn(7, requires_grad=True)
    expected = by_loop(x, index, SIZE, "sum")
    with torch.inference_mode():
        prepared = lw.SortedIndex(index, SIZE)
    index.numpy()[:] = 4
    prepared.index.zero_()
    for twin in (
        prepared,
        prepared.to("cpu"),
        copy.deepcopy(prepared),
        pickle.loads(pickle.dumps(prepared)),
    ):
        assert_close(lw.segment_reduce(x, twin), expected)
    assert (len(prepared), prepared.size) == (7, SIZE)


def test_the_backward_does_not_see_a_later_write_to_the_index():
    index, x = TARGET.clone(), torch.ones(7, requires_grad=True)
    result = lw.gather_reduce(x, index, index)
    index.data.fill_(10**9)
    result.sum().backward()
    assert x.grad.tolist() == [2, 2, 0, 3, 0, 0, 0]


X, PREPARED = torch.ones(7, 4), lw.SortedIndex(TARGET, SIZE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lw.SortedIndex(TARGET, 3), IndexError, "index 3 is out of bounds for size 3"),
        (lambda: lw.SortedIndex(TARGET + 2**32, 5), IndexError, "index 4294967299 is out"),
        (lambda: lw.SortedIndex(TARGET, -1), ValueError, "size must be from 0 to"),
        (lambda: lw.SortedIndex(TARGET, 2**31), ValueError, "2,147,483,647, not 2147483648"),
        (lambda: lw.SortedIndex(TARGET, 5.0), TypeError, "size must be an integer, not float"),
        (lambda: lw.SortedIndex([1], 5), TypeError, "index must be a tensor, not list"),
        (lambda: lw.segment_reduce(X, TARGET - 1), IndexError, "index -1 is out of bounds"),
        (lambda: lw.segment_reduce(X, TARGET.float()), TypeError, "int32, not torch.float32"),
        (lambda: lw.segment_reduce(X, EXPANDED), ValueError, r"one dimension, not .*\(7, 4\)"),
        (lambda: lw.segment_reduce(X, TARGET, reduce="prod"), ValueError, "min, not 'prod'"),
        (lambda: lw.segment_reduce(X[0, 0], TARGET), ValueError, "at least one dimension"),
        (lambda: lw.segment_reduce(X[1:], PREPARED), ValueError, "SortedIndex.*length 7.* 6 rows"),
        (lambda: lw.segment_reduce(X, PREPARED, 6), ValueError, "6, but .*SortedIndex of size 5"),
        (lambda: lw.segment_softmax(X, PREPARED.to("meta")), ValueError, "on meta, but src is on"),
        (lambda: lw.segment_softmax(X.long(), TARGET), TypeError, "floating-point dtype"),
        (lambda: lw.gather_reduce(X[:6], SOURCE, TARGET), IndexError, "source index 6 is out"),
        (lambda: lw.gather_reduce(X, SOURCE, TARGET, 2), IndexError, "target index 3 is out"),
        (lambda: lw.gather_reduce(X, SOURCE[1:], TARGET), ValueError, "6, but target has 7"),
        (lambda: lw.gather_reduce(X, PREPARED, TARGET), ValueError, "size 5, but x has 7 rows"),
        (lambda: lw.gather_reduce(X, SOURCE, TARGET, weight=X[0]), ValueError, r"shape \(4,\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("reduce", ["sum", "amax", "prod"])
@pytest.mark.parametrize("expanded", [True, False])
def test_a_bad_index_leaves_the_destination_as_it_was(reduce, expanded):
    dest, index = torch.randn(3, 4), EXPANDED.flip(0) if not expanded else EXPANDED
    before = dest.clone()
    with pytest.raises(RuntimeError, match="index 3 is out of bounds"):
        lw.scatter_reduce_(dest, 0, index, X + 1, reduce)
    assert torch.equal(dest, before)


def test_freed_storage_is_refused():
    x = torch.ones(7, 4)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"gather_reduce: the storage .* was freed"):
        lw.gather_reduce(x, SOURCE, TARGET)


def test_a_write_in_place_is_seen_by_autograd():
    dest = torch.ones(SIZE, 4)
    loss = (dest * torch.ones(4, requires_grad=True)).sum()
    lw.scatter_reduce_(dest, 0, EXPANDED, X, "sum")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_tensor_of_messages_is_made():
    index, x, weight = skewed_index(4000, 20), torch.randn(20, 64), torch.randn(4000)
    for reduce in ("mean", "max"):
        function = lambda x, w, r=reduce: lw.gather_reduce(x, index, index, weight=w, reduce=r)  # noqa: E731
        with torch.profiler.profile(profile_memory=True) as profile:
            with_gradients(function, [x, weight])
        assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 4000 * 64
