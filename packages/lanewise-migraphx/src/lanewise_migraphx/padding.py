"""Padding named dimensions of a model's inputs, and cutting its outputs back."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lanewise_migraphx.errors import InputError, listing
from lanewise_migraphx.model import feeds
from lanewise_migraphx.model.description import Model
from lanewise_migraphx.model.shapes import Shapes
from lanewise_migraphx.providers.base import Session
from lanewise_migraphx.workers.reference import unoptimised

Axes = dict[str, dict[int, str]]
"""For each tensor, the padded dimension that each of its axes is."""


class Padding:
    def __init__(
        self,
        model: Model,
        names: str | Iterable[str] | None,
        values: Mapping[str, Any] | None,
        example: Shapes,
    ) -> None:
        self._model = model
        self.names = [names] if isinstance(names, str) else list(names or ())
        self._declared = {d for item in model.inputs for d in item.dims or () if isinstance(d, str)}
        if unknown := [name for name in self.names if name not in self._declared]:
            raise InputError(
                f"the model's inputs have no dimension {listing(unknown)} to pad: their named "
                f"dimensions are {listing(sorted(self._declared))}"
            )
        self._inputs = self._axes({item.name: item.dims for item in model.inputs})
        self._values = self._fillers(values or {})
        self._outputs = self._axes(model.outputs)
        if self.names and (unsettled := [n for n, d in model.outputs.items() if self._is_open(d)]):
            self._probe(unsettled, example)

    def fits(self, shapes: Shapes, pinned: Shapes) -> bool:
        return shapes.keys() == pinned.keys() and all(
            len(shapes[name]) == len(room)
            and all(
                size <= most if axis in self._inputs[name] else size == most
                for axis, (size, most) in enumerate(zip(shapes[name], room, strict=True))
            )
            for name, room in pinned.items()
        )

    def pad(self, values: Mapping[str, Any], pinned: Shapes) -> dict[str, Any]:
        padded = dict(values)
        for item in (item for item in self._model.inputs if self._inputs[item.name]):
            value = values[item.name]
            if isinstance(value, list):  # which ONNX Runtime converts, unlike an array
                value = np.asarray(value, item.dtype)
            array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
            dtype = object if item.dtype == "object" else array.dtype
            padded[item.name] = np.full(pinned[item.name], self._values[item.name], dtype)
            padded[item.name][tuple(map(slice, array.shape))] = array
        return padded

    def cut(self, outputs: Iterable[tuple[str, Any]], shapes: Shapes, pinned: Shapes) -> list[Any]:
        wanted, padded = self._sizes(shapes), self._sizes(pinned)
        results = []
        for name, value in outputs:
            for axis, dimension in self._outputs[name].items():
                if np.shape(value)[axis : axis + 1] != (padded[dimension],):
                    raise InputError(
                        f"the output {name!r} cannot be cut back: its axis {axis} should be "
                        f"{dimension!r}, which is {padded[dimension]}, in {list(np.shape(value))}"
                    )
                value = np.ascontiguousarray(
                    value[(*[slice(None)] * axis, slice(wanted[dimension]))]
                )
            results.append(value)
        return results

    def _axes(self, tensors: Mapping[str, list[int | str | None] | None]) -> Axes:
        return {
            name: {
                axis: d
                for axis, d in enumerate(dims or ())
                if isinstance(d, str) and d in self.names
            }
            for name, dims in tensors.items()
        }

    def _fillers(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in values if not self._inputs.get(name)]:
            raise InputError(f"pad_values names {listing(unknown)}, which is not a padded input")
        given = {
            i.name: values.get(i.name, "" if i.dtype == "object" else 0) for i in self._model.inputs
        }
        fillers = feeds.load(given, self._model.inputs)
        if several := [name for name, filler in fillers.items() if filler.size != 1]:
            raise InputError(f"pad_values needs a single value for {listing(several)}")
        return {name: filler.item() for name, filler in fillers.items()}

    def _sizes(self, shapes: Shapes) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for name, axes in self._inputs.items():
            for axis, dimension in axes.items():
                if sizes.setdefault(dimension, size := shapes[name][axis]) != size:
                    raise InputError(f"{dimension!r} is {sizes[dimension]}, but {size} in {name!r}")
        return sizes

    def _is_open(self, dims: list[int | str | None] | None) -> bool:
        """Whether an output has an axis that is neither fixed nor one of the inputs'."""
        return dims is None or any(not isinstance(d, int) and d not in self._declared for d in dims)

    def _probe(self, outputs: list[str], example: Shapes) -> None:
        """See how those outputs follow each dimension, by running the model on the CPU."""
        session, sizes = unoptimised(self._model.path), self._sizes(example)
        for dimension, size in sizes.items():
            seen: dict[int, list[tuple[int, ...]]] = {}
            # Far apart, so that a size which is halved and rounded cannot pass for a fixed one.
            for trial in dict.fromkeys((size, size // 2 - 1, 2 * size + 1, size // 2, 1)):
                if len(seen) < 2 and trial > 0:
                    with suppress(Exception):  # ONNX Runtime's have no base of their own
                        seen[trial] = self._shapes_at(session, outputs, example, dimension, trial)
            if len(seen) < 2:
                raise InputError(
                    f"the model does not say how {listing(outputs)} follow {dimension!r}, and does "
                    "not run on made-up inputs: name those outputs' dimensions in the model"
                )
            for name, *shapes in zip(outputs, *seen.values(), strict=True):
                for axis, found in enumerate(zip(*shapes, strict=False)):
                    if found == tuple(seen):
                        self._outputs[name][axis] = dimension
                    elif len(set(found)) > 1:
                        raise InputError(
                            f"{dimension!r} cannot be padded: axis {axis} of the output {name!r} "
                            "depends on it without being it, so it could not be cut back"
                        )

    def _shapes_at(
        self, session: Session, outputs: list[str], example: Shapes, dimension: str, size: int
    ) -> list[tuple[int, ...]]:
        shapes = {
            name: tuple(
                size if self._inputs[name].get(axis) == dimension else n
                for axis, n in enumerate(shape)
            )
            for name, shape in example.items()
        }
        return list(map(np.shape, session.run(outputs, feeds.constant(self._model.inputs, shapes))))
