"""``multi_session()``: several sets of shapes behind one ``run``."""

import math
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from lanewise_migraphx.errors import InputError, listing
from lanewise_migraphx.model import feeds
from lanewise_migraphx.model.description import Model, StrPath
from lanewise_migraphx.model.feeds import Feeds, FeedsLike
from lanewise_migraphx.model.identity import identify
from lanewise_migraphx.model.shapes import Shapes, ShapesLike, describe
from lanewise_migraphx.padding import Padding
from lanewise_migraphx.providers.base import Session
from lanewise_migraphx.sessions import session
from lanewise_migraphx.store import Store


class MultiSession:
    """What ``multi_session`` returns. ``sessions`` has a warm session for each set of shapes."""

    def __init__(self, model: Model, sessions: list[Session], padding: Padding) -> None:
        self.sessions = sessions
        self._model, self._padding = model, padding
        self._by_size = sorted(
            sessions, key=lambda s: sum(map(math.prod, s.lanewise.shapes.values()))
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As ``InferenceSession.run``, on the session of these shapes or the smallest that fits."""
        if missing := [item.name for item in self._model.inputs if item.name not in input_feed]:
            raise InputError(f"the given inputs lack {listing(missing)}")
        shapes = {item.name: _shape_of(input_feed[item.name]) for item in self._model.inputs}
        chosen = self.session_for(shapes)
        if chosen.lanewise.shapes == shapes:
            return list(chosen.run(output_names, input_feed, run_options))
        padded = self._padding.pad(input_feed, chosen.lanewise.shapes)
        outputs = chosen.run(output_names, padded, run_options)
        named = zip(output_names or self._model.outputs, outputs, strict=True)
        return self._padding.cut(named, shapes, chosen.lanewise.shapes)

    def session_for(self, shapes: Shapes) -> Session:
        """The session that ``run`` would use for inputs of ``shapes``."""
        shapes = {name: tuple(shape) for name, shape in shapes.items()}
        exact = (one for one in self.sessions if one.lanewise.shapes == shapes)
        roomy = (one for one in self._by_size if self._padding.fits(shapes, one.lanewise.shapes))
        if chosen := next(exact, None) or next(roomy, None):
            return chosen
        held = "; ".join(describe(one.lanewise.shapes) for one in self.sessions)
        advice = "add these" + ("" if self._padding.names else ", or name dimensions in pad=")
        raise InputError(f"no session takes {describe(shapes)}; the shapes are {held}: {advice}")

    def get_inputs(self) -> list[Any]:
        """Each input's ``name``, ``type`` and ``shape``, as the model declares them."""
        declared = {item.name: item.dims for item in self._model.inputs}
        return _described(self.sessions[0].get_inputs(), declared)

    def get_outputs(self) -> list[Any]:
        return _described(self.sessions[0].get_outputs(), self._model.outputs)

    def get_providers(self) -> list[str]:
        return list(self.sessions[0].get_providers())


def _shape_of(value: Any) -> tuple[int, ...]:
    is_ort_value = callable(getattr(value, "shape", None))
    return tuple(value.shape() if is_ort_value else np.shape(value))


def _described(values: Iterable[Any], shapes: Mapping[str, Any]) -> list[Any]:
    return [
        SimpleNamespace(name=v.name, type=v.type, shape=list(shapes[v.name] or ())) for v in values
    ]


def multi_session(
    model: StrPath,
    shapes: ShapesLike | None = None,
    *,
    pad: str | Iterable[str] | None = None,
    pad_values: Mapping[str, Any] | None = None,
    inputs: FeedsLike | Sequence[FeedsLike] | None = None,
    store: StrPath | None = None,
    **options: Any,
) -> MultiSession:
    """Return one object that serves several sets of shapes, each from a warm session of its own.

    Args:
        model: The path of an ONNX file.
        shapes: Several sets of shapes, as for ``tune``.
        pad: The names of dimensions that may be padded up to the next set. The outputs are cut
            back. Without it, inputs must have one of the sets exactly.
        pad_values: What to pad with, by input name. The default is zero.
        inputs: Values to warm the sessions with, as for ``tune``.
        store: The folder that keeps programs and verdicts.
        **options: The other keywords of ``session``.

    Raises:
        InputError, ProviderError, StoreError: The message names the cause.
    """
    found = identify(model, Store(store).notes)
    pairs: list[tuple[Shapes, Feeds | None]] = feeds.pair(shapes, inputs, found.inputs)
    padding = Padding(found, pad, pad_values, pairs[-1][0])
    opened = [session(model, one, inputs=given, store=store, **options) for one, given in pairs]
    return MultiSession(found, opened, padding)
