"""From shapes as people type them to one exact shape for every input."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lanewise_migraphx.errors import InputError, listing
from lanewise_migraphx.model.description import Input

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
ShapesLike = Mapping[str, Any] | str | Sequence[Any]

MOST_SHAPES = 64
MOST_INPUT_BYTES = 16 * 2**30
MOST_DIMENSIONS = 32
_SEPARATOR = r"\s*[xX*,\N{MULTIPLICATION SIGN}]\s*|\s+"


def parse(value: object) -> Shape:
    """``1x3x224x224``, ``1,3,224,224``, either in brackets, a sequence of sizes, or one size."""
    try:
        if isinstance(value, str):
            text = value.strip().strip("()[]").strip().removesuffix(",")
            parts = re.split(_SEPARATOR, text) if text or not value.strip() else []
            shape = tuple(int(part) if part.isdecimal() else -1 for part in parts)
        else:
            sizes: list[Any] = list(value) if isinstance(value, Iterable) else [value]
            shape = tuple(map(operator.index, sizes))
    except (TypeError, ValueError):
        shape = (-1,)
    if min(shape, default=0) < 0:
        raise InputError(
            f"{value!r} is not a shape: give whole sizes from 0 up, as 1x3x224x224 or 1,3,224,224"
        )
    if len(shape) > MOST_DIMENSIONS:
        raise InputError(f"a shape has at most {MOST_DIMENSIONS} dimensions, not {len(shape)}")
    return shape


def spell(dims: Iterable[object]) -> str:
    sizes = ["?" if dim is None else str(dim) for dim in dims]
    return "x".join(sizes) if sizes and "".join(sizes).isdecimal() else f"[{', '.join(sizes)}]"


def describe(shapes: Mapping[str, Sequence[int]]) -> str:
    """``a=1x8 b=1x8`` is told as ``a,b=1x8``."""
    names: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        names.setdefault(spell(shape), []).append(name)
    return " ".join(f"{','.join(group)}={shape}" for shape, group in names.items()) or "no inputs"


def _dimension_names(inputs: Sequence[Input]) -> list[str]:
    return sorted({dim for item in inputs for dim in item.dims or () if isinstance(dim, str)})


def _is_several(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, str | list | tuple) for item in value
    )


def _sizes(dimension: str, value: object) -> list[Shape]:
    text = ",".join(map(str, np.array(value, object).flat))
    words = [word.strip(" ()[]") for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise InputError(f"{dimension!r} is a dimension: give it a size, or sizes such as 1,8")
    return [parse(word) for word in words]


def _spread(request: Mapping[str, Any], inputs: Sequence[Input]) -> list[dict[str, Shape]]:
    """A name with several values makes several requests; a name with one holds for them all."""
    input_names, dimensions = [item.name for item in inputs], _dimension_names(inputs)
    columns: dict[str, list[Shape]] = {}
    for name, value in request.items():
        if name == "" and len(inputs) != 1:
            raise InputError(f"say which input a shape is for, as NAME=1x3: {listing(input_names)}")
        key = name or input_names[0]
        if key not in input_names and key not in dimensions:
            named = f"; its named dimensions are {listing(dimensions)}" if dimensions else ""
            raise InputError(
                f"the model has no input {name!r}: its inputs are {listing(input_names)}{named}"
            )
        if key in input_names:
            values = [parse(item) for item in (value if _is_several(value) else [value])]
        else:
            values = _sizes(key, value)
        columns.setdefault(key, []).extend(values)
    count = max(map(len, columns.values()), default=1)
    if any(len(values) not in (1, count) for values in columns.values()):
        counts = ", ".join(f"{len(values)} for {name!r}" for name, values in columns.items())
        raise InputError(f"give each name one value or the same number of values, not {counts}")
    return [
        {name: values[row % len(values)] for name, values in columns.items()}
        for row in range(count)
    ]


def _require_fit(item: Input, shape: Shape) -> None:
    if item.dims is not None and (
        len(shape) != len(item.dims)
        or any(isinstance(d, int) and d != size for d, size in zip(item.dims, shape, strict=True))
    ):
        raise InputError(
            f"the input {item.name!r} has the shape {spell(item.dims)}, "
            f"which {spell(shape)} does not fit"
        )


def complete(given: Mapping[str, Shape], inputs: Sequence[Input]) -> Shapes:
    """Every input's shape: given, fixed in the model, or implied by a dimension's name."""
    named = {item.name: item for item in inputs}
    sizes = {name: {shape[0]} for name, shape in given.items() if name not in named}
    chosen = set(sizes)
    for item in (named[name] for name in given if name in named):
        _require_fit(item, given[item.name])
        for dim, size in zip(item.dims or (), given[item.name], strict=False):
            if isinstance(dim, str):
                if dim in chosen and size not in sizes[dim]:
                    raise InputError(f"{dim!r} is {given[dim][0]}, but {size} in {item.name!r}")
                sizes.setdefault(dim, set()).add(size)

    known: dict[object, int] = {dim: min(found) for dim, found in sizes.items() if len(found) == 1}
    shapes = {}
    for item in inputs:
        dims = [known.get(dim, dim) for dim in item.dims or ()]
        fixed = tuple(dim for dim in dims if isinstance(dim, int))
        if item.name not in given and (item.dims is None or len(fixed) < len(dims)):
            example = spell(dim if isinstance(dim, int) else 1 for dim in dims or [1])
            state = "no declared shape" if item.dims is None else f"the shape {spell(dims)}"
            raise InputError(
                f"the input {item.name!r} has {state}, so a dimension is not pinned; give its "
                f"exact shape, as in --shape {item.name}={example} or "
                f"shapes={{{item.name!r}: {example!r}}}"
            )
        shapes[item.name] = given.get(item.name, fixed)

    total = sum(math.prod(shapes[item.name]) * np.dtype(item.dtype).itemsize for item in inputs)
    if total > MOST_INPUT_BYTES:
        raise InputError(
            f"the inputs {describe(shapes)} exceed the limit of {MOST_INPUT_BYTES >> 30} GiB"
        )
    return shapes


def resolve(request: ShapesLike | None, inputs: Sequence[Input]) -> list[Shapes]:
    """The distinct sets of shapes that a request names, in its order."""
    requests: Sequence[Any]
    if request is None or isinstance(request, Mapping):
        requests = [request or {}]
    elif isinstance(request, list | tuple) and all(isinstance(r, Mapping) for r in request):
        requests = request or [{}]
    else:
        requests = [{"": request}]
    rows = [row for one in requests for row in _spread(one, inputs)]
    if len(rows) > MOST_SHAPES:
        raise InputError(f"one call takes at most {MOST_SHAPES} shapes, not {len(rows)}")
    found = (complete(row, inputs) for row in rows)
    return list({tuple(shapes.values()): shapes for shapes in found}.values())
