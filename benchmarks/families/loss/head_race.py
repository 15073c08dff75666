"""The fused head and its peers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import lanewise_kernels.torch as lw
from benchmarks.harness import (
    Contestant,
    Measurement,
    Run,
    Skip,
    WrongResult,
    quantity,
    race,
    relative_error,
)
from benchmarks.harness.memory import peak_bytes

WIDTH, CLASSES, ROWS = 768, 50_257, 1024
_TOLERANCE = 2e-5
_ROWS_CHECKED_AT_ONCE = 256

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def _unfused(input: Tensor, matrix: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, matrix), target)


class _Problem:
    def __init__(self, run: Run, rows: int, ignored: float) -> None:
        torch.manual_seed(0)
        device = run.torch_device
        self.input = torch.randn(rows, WIDTH, device=device).requires_grad_()
        self.matrix = (0.02 * torch.randn(CLASSES, WIDTH, device=device)).requires_grad_()
        self.target = torch.randint(CLASSES, (rows,), device=device)
        self.target[torch.randperm(rows)[: round(ignored * rows)]] = -100

    def step(self, function: Loss) -> Sequence[Tensor]:
        loss = function(self.input, self.matrix, self.target)
        return loss, *torch.autograd.grad(loss, (self.input, self.matrix))

    def contestant(self, name: str, function: Loss) -> Contestant:
        call = partial(self.step, function)
        return Contestant(name, call, lambda: max(map(relative_error, call(), self._exact)))

    def products(self) -> Callable[[], object]:
        """Into memory that is already there."""
        input, matrix = self.input.detach(), self.matrix.detach()
        logits, for_input, for_matrix = input @ matrix.t(), input.clone(), matrix.clone()
        return lambda: (
            torch.mm(input, matrix.t(), out=logits),
            torch.mm(logits, matrix, out=for_input),
            torch.mm(logits.t(), input, out=for_matrix),
        )

    def exact(self, rows: slice) -> Sequence[Tensor]:
        leaves = [
            each.detach().double().requires_grad_() for each in (self.input[rows], self.matrix)
        ]
        loss = _unfused(leaves[0], leaves[1], self.target[rows])
        return loss, *torch.autograd.grad(loss, leaves)

    @cached_property
    def _exact(self) -> Sequence[Tensor]:
        return self.exact(slice(None))


def measure_time(run: Run, ignored: float) -> Measurement:
    problem = _Problem(run, ROWS, ignored)
    fused = partial(lw.linear_cross_entropy, skip_ignored=bool(ignored))
    return race(
        run,
        problem.contestant("Lanewise", fused),
        problem.contestant("linear, cross_entropy", _unfused),
        [problem.contestant(*peer) for peer in _peers(run)],
        floor=None if ignored else problem.products(),
        tolerance=_TOLERANCE,
        min_rounds=3,
    )


def _peers(run: Run) -> Iterator[tuple[str, Loss]]:
    thorough = run.full or run.device == "gpu"  # On two cores these two take a minute and a half.
    if thorough:
        torch.compiler.reset()
        yield "torch.compile", torch.compile(_unfused, fullgraph=True, dynamic=False)
    if thorough and (options := getattr(torch.nn, "LinearCrossEntropyOptions", None)):
        yield "torch, chunked", partial(vars(F)["linear_cross_entropy"], options=options())
    if run.device == "gpu" and find_spec("liger_kernel"):
        liger = import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
        yield "Liger", lambda input, matrix, target: liger(matrix, input, target)


def measure_memory(run: Run, rows: float) -> Measurement:
    problem = _Problem(run, int(rows), 0)
    lw.linear_cross_entropy(problem.input[:64], problem.matrix, problem.target[:64])  # Warm up.
    results: list[Tensor] = []
    peak = peak_bytes(run, lambda: results.extend(problem.step(lw.linear_cross_entropy)))
    last = slice(-_ROWS_CHECKED_AT_ONCE, None)
    expected = problem.exact(last)[1] * _ROWS_CHECKED_AT_ONCE / rows
    if (error := relative_error(results[1][last], expected)) > _TOLERANCE:
        raise WrongResult(f"Lanewise is off by {error:.3g}")
    beyond = peak - problem.input.nbytes - problem.matrix.nbytes
    return quantity("x logits", beyond / (4 * rows * CLASSES))


def measure_step(run: Run) -> Measurement:
    if not find_spec("transformers"):
        raise Skip("transformers is not installed")
    transformers = import_module("transformers")
    torch.manual_seed(0)
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    ours = copy.deepcopy(stock.to(run.torch_device).train())
    lw.fuse(ours)
    tokens = torch.randint(CLASSES, (4, 128), device=run.torch_device)
    labels = tokens.clone()
    labels[:, : round(0.6 * 128)] = -100  # A prompt.

    def gradients(model: Any) -> list[Tensor]:
        torch.manual_seed(0)  # For dropout.
        loss = model(tokens, labels=labels).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    def contestant(name: str, model: Any, check: Callable[[], float] | None = None) -> Contestant:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step() -> None:
            optimizer.zero_grad()
            model(tokens, labels=labels).loss.backward()
            optimizer.step()

        return Contestant(name, step, check)

    # Against the model's own float32 result: dropout draws other masks in float64.
    error = max(map(relative_error, gradients(ours), gradients(stock)))
    contestants = contestant("Lanewise", ours, lambda: error), contestant("stock", stock)
    return race(run, *contestants, tolerance=1e-4, min_rounds=3)
