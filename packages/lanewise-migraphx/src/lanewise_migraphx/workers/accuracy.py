"""Comparing a candidate's outputs with the CPU provider's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Outputs = dict[str, NDArray[Any]]

# The first two are those of `migraphx-driver verify`. bf16 and int8 round more coarsely than fp16.
TOLERANCES = {"fp32": 1e-3, "fp16": 4e-2, "bf16": 1.5e-1, "int8": 1.5e-1}
_MASKED = -1e4


def tolerance_for(*precisions: str) -> float:
    return max(TOLERANCES.get(name, 0) for name in precisions)


def flatten(name: str, value: object) -> Iterator[tuple[str, NDArray[Any]]]:
    """The arrays in an output, which may be a sequence or a map."""
    if isinstance(value, list | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(f"{name}[{key}]", item)
    elif value is not None:
        yield name, np.asarray(value)


def all_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(array).all() for array in outputs.values() if array.dtype.kind == "f")


def any_comparable(outputs: Outputs) -> bool:
    """Whether a candidate could fail against these at all."""
    return any(array.dtype.kind != "f" or np.isfinite(array).any() for array in outputs.values())


def _scale(expected: NDArray[np.float64]) -> float:
    """The typical size of an output. Masked logits would dwarf the values that matter."""
    lowest = expected.min()
    if lowest <= _MASKED and (expected > lowest).any():
        expected = expected[expected > lowest]
    peak = float(np.abs(expected).max())
    return peak * float(np.sqrt(np.mean((expected / peak) ** 2))) if peak else 1.0


def _float_error(actual: NDArray[Any], expected: NDArray[Any]) -> tuple[float, str | None]:
    finite = np.isfinite(expected)
    if count := np.count_nonzero(finite & ~np.isfinite(actual)):
        return 0.0, f"has {count:,} new NaN or infinite values"
    if count := np.count_nonzero(np.isinf(expected) & (actual != expected)):
        return 0.0, f"differs in {count:,} values that should be infinite"
    if not finite.any():
        return 0.0, None
    got, wanted = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    return float(np.max(np.abs(got - wanted) / (_scale(wanted) + np.abs(wanted)))), None


def compare(
    actual: Outputs, expected: Outputs, tolerance: float
) -> tuple[float | None, str | None]:
    """The largest error, where it is a number, and what is wrong, if anything.

    A value's error is ``|actual - expected| / (|expected| + rms(expected))``, so that outputs
    of any magnitude are held to the same number of digits.
    """
    if actual.keys() != expected.keys():
        return None, "the outputs are not the ones that the CPU provider returns"
    errors = {}
    for name, wanted in expected.items():
        got, fault = actual[name], None
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            fault = f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        elif wanted.dtype.kind == "f":
            errors[name], fault = _float_error(got, wanted)
        elif count := np.count_nonzero(got != wanted):
            fault = f"differs in {count:,} of {wanted.size:,} values that must match exactly"
        if fault:
            return None, f"the output {name!r} {fault}"
    worst, error = max(errors.items(), key=lambda item: item[1], default=("", 0.0))
    if error > tolerance:
        return error, f"the output {worst!r} is off by {error:.2g}; {tolerance:g} is allowed"
    return error, None
