"""What only the CPU core has: instruction sets, blocks of rows and reused gradient memory."""

import math
import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from kernel_testing import DTYPES, dtype_id
from loss_testing import (
    LOSSES,
    assert_matches_float64,
    loss_and_gradient,
    random_case,
    random_weight,
)

import lanewise_kernels.torch as lw
from lanewise_kernels.loss.plan import LossCall, LossCpuTuning, why_stock
from lanewise_kernels.native import REUSED_FROM_BYTES

# Several blocks of 512 rows, cut in the middle of samples; several pieces of 1,024 classes.
SHAPES = [
    (1537, 3),
    (1100, 17),
    (9, 4111),
    (13, 9, 101),
    (400, 5, 3),
    (2, 3, 20_001),
    (1, 5003, 70),
]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_id)
def test_many_blocks(isa, name, dtype):
    smoothing = {"label_smoothing": 0.1} if name == "cross_entropy" else {}
    for shape in SHAPES:
        scores, target = random_case(shape, dtype)
        assert_matches_float64(name, "cpu", scores, target)
        options = {"weight": random_weight(scores), "ignore_index": 1, "reduction": "none"}
        assert_matches_float64(name, "cpu", scores, target, **options, **smoothing)


@pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -86), (torch.float64, -707)])
def test_exp_is_good_to_two_units_in_the_last_place(isa, dtype, lowest):
    """Beside a logit of 0, the gradient at a very low one is its exponential."""
    low = torch.linspace(lowest, -40, 20_001, dtype=dtype)
    scores, target = torch.stack([torch.zeros_like(low), low], 1), torch.zeros(len(low)).long()
    gradient = loss_and_gradient(lw.cross_entropy, scores, target, reduction="sum")[1]
    error = gradient[:, 1].double() / low.double().exp() - 1
    assert error.abs().max() <= 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_id)
def test_log_is_good_to_two_units_in_the_last_place(isa, dtype):
    """With k logits of 0 and the rest -inf, the loss is log k."""
    scores = torch.full((700, 700), -math.inf, dtype=dtype).triu(1)
    loss = lw.cross_entropy(scores, torch.zeros(700).long(), reduction="none")
    expected = torch.arange(1, 701).double().log()
    torch.testing.assert_close(loss.double(), expected, rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("name", LOSSES)
def test_the_first_bad_target_is_the_one_named(name):
    scores, target = random_case((200_000, 3))
    target[70_000], target[150_000] = 5, -9
    with pytest.raises(IndexError, match=r"Target 5 is out of bounds.* 3 classes"):
        getattr(lw, name)(scores, target)


@pytest.mark.parametrize("row", [(7,), (4111,), (3, 1001)], ids=str)
def test_a_large_copy_of_the_logits_is_whole_wherever_its_pieces_start(row):
    scores, target = random_case((REUSED_FROM_BYTES // 4 // math.prod(row) + 1, *row))
    found, expected = (
        loss_and_gradient(loss, scores, target, reduction="sum")[1]
        for loss in (lw.cross_entropy, F.cross_entropy)
    )
    torch.testing.assert_close(found, expected)


def large_gradient(label):
    rows = REUSED_FROM_BYTES // 4 // 1000 + 1
    scores = torch.zeros(()).expand(rows, 1000)
    return loss_and_gradient(lw.nll_loss, scores, torch.full((rows,), label), reduction="sum")[1]


def holds_only(gradient, label):
    return bool((gradient[:, label] == -1).all()) and gradient.count_nonzero() == len(gradient)


def test_a_large_gradient_is_reused_only_once_nothing_refers_to_it():
    first = large_gradient(1)
    address, view = first.data_ptr(), first[1:]
    del first
    second = large_gradient(2)
    assert second.data_ptr() != address
    assert holds_only(view, 1)
    del view
    third = large_gradient(3)
    assert third.data_ptr() == address
    assert holds_only(second, 2)
    assert holds_only(third, 3)


def test_a_large_gradient_accumulates_and_can_be_shared():
    scores = torch.zeros(REUSED_FROM_BYTES // 4 // 8, 8, requires_grad=True)
    for _ in range(2):
        lw.nll_loss(scores, torch.zeros(len(scores)).long(), reduction="sum").backward()
    assert holds_only(scores.grad.share_memory_() / 2, 0)


def _loss_in_child(case, results):
    results.put(lw.cross_entropy(*case).item())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_computes_the_same_loss():
    case = random_case((3000, 100))
    expected = lw.cross_entropy(*case)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=_loss_in_child, args=(case, results), daemon=True)
    child.start()
    assert results.get(timeout=120) == expected.item()
    child.join()
    torch.testing.assert_close(expected, F.cross_entropy(*case))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("shape", [(1100, 17), (13, 9, 101)])
@pytest.mark.parametrize("bad", [5000, -1])
def test_a_target_that_goes_out_of_range_before_the_backward_raises(isa, name, shape, bad):
    scores, target = random_case(shape, torch.float32)
    loss = getattr(lw, name)(scores.requires_grad_(), target)
    target.numpy().flat[-2] = bad  # Autograd does not see a write through NumPy.
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        loss.backward()


@pytest.mark.parametrize(
    ("rows", "classes", "needs_gradient", "ours"),
    [
        (32, 50_257, True, False),
        (256, 50_257, True, True),
        (256, 50_257, False, False),
        (65_536, 10, True, True),
        (65_536, 10, False, False),
        (1_000_000, 10, False, True),
    ],
)
def test_nll_is_sized_by_its_rows_until_the_gradient_is_large(rows, classes, needs_gradient, ours):
    call = LossCall("nll_loss", 4, rows, classes, needs_gradient)
    assert (why_stock(call, LossCpuTuning()) is None) == ours
