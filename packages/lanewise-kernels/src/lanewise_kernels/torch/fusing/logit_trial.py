"""Find out what a language model does to its logits, by running it on two tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HARMLESS = {"float", "contiguous", "to"}
_OPERATORS = {"truediv": "div", "true_divide": "div", "rmul": "mul"}


class UnfusableError(Exception):
    """The message says why the model must keep its logits."""


class _Watch(TorchFunctionMode):
    """Lists the calls that take the logits, or something that was made from them."""

    def __init__(self) -> None:
        super().__init__()
        self.derived: list[Tensor] = []
        self.steps: list[tuple[str, Any]] = []
        self.heads = 0
        self.losses: list[bool] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [*args, *(kwargs or {}).values()]
        given += [each for group in given if isinstance(group, (list, tuple)) for each in group]
        name = func.__name__.strip("_")
        reads_values = name not in ("get", "size", "dim")
        if reads_values and any(each is seen for each in given for seen in self.derived):
            on_the_latest = args and args[0] is self.derived[-1]
            if not (on_the_latest and name in _HARMLESS):
                operand = args[1] if on_the_latest and len(args) == 2 else None
                self.steps.append((_OPERATORS.get(name, name), operand))
            self.derived.append(result)
        return result

    def see_head(self, head: Any, inputs: Any, logits: Tensor) -> None:
        self.heads += len(inputs)
        self.derived.append(logits)

    def see_loss(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        width = kwargs.get("vocab_size", args[0] if args else None)
        latest = bool(self.derived) and logits is self.derived[-1]
        self.losses.append(latest and width == logits.shape[-1])
        return torch.zeros((), device=logits.device)


def find_softcap(model: Any) -> float | None:
    """The model's soft cap, or None if it passes its logits straight to its loss."""
    watch = _run(model)
    if watch.heads != 1 or not watch.losses:
        raise UnfusableError("it computes its loss in its own way, not with loss_function")
    match watch.steps:
        case []:
            softcap = None
        case [("div", int(cap) | float(cap)), ("tanh", _), ("mul", again)] if cap == again > 0:
            softcap = float(cap)
        case steps:
            names = ", ".join(dict.fromkeys(name for name, _ in steps))
            raise UnfusableError(f"it does something else to its logits ({names})")
    if watch.losses != [True]:
        raise UnfusableError("its loss is not simply that of its head's logits")
    return softcap


def _run(model: Any) -> _Watch:
    """In training mode, but leaving no trace in the model or the random generators."""
    watch, head = _Watch(), model.get_output_embeddings()
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    own_loss = vars(model).get("_loss_function")
    hook = head.register_forward_hook(watch.see_head)
    device = model.get_input_embeddings().weight.device
    try:
        model.train()
        model.loss_function = watch.see_loss
        tokens = torch.ones(1, 2, dtype=torch.long, device=device)
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.no_grad(),
            watch,
        ):
            model.forward(input_ids=tokens, labels=tokens)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise UnfusableError(f"a trial on two tokens failed ({cause})") from error
    finally:
        hook.remove()
        vars(model).pop("_loss_function", None)
        if own_loss is not None:
            model.loss_function = own_loss
        for module, training in modes:
            module.training = training
        for buffer, before in buffers:
            buffer.data.copy_(before)
    return watch
