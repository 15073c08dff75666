"""Values to run a model on: the user's, or made-up ones that are valid for it."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise_migraphx.errors import InputError, listing
from lanewise_migraphx.model import shapes as shape_rules
from lanewise_migraphx.model.description import Input, StrPath
from lanewise_migraphx.model.shapes import Shapes, ShapesLike

Feeds = dict[str, NDArray[Any]]
FeedsLike = Mapping[str, Any] | StrPath


def read_npz(path: Path) -> dict[str, Any]:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(item.file_size for item in archive.infolist()) > shape_rules.MOST_INPUT_BYTES:
                raise ValueError(f"it unpacks to over {shape_rules.MOST_INPUT_BYTES >> 30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception as error:  # zipfile, its codecs and NumPy have a dozen kinds between them
        raise InputError(
            f"cannot read the inputs {path}: {getattr(error, 'strerror', None) or error}; "
            "write them with numpy.savez(FILE, NAME=array, ...)"
        ) from None


def _convert(item: Input, value: object) -> NDArray[Any]:
    """Accept NumPy's default float64 and int64, but never a conversion that changes meaning."""
    wanted = np.dtype(item.dtype)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the value for {item.name!r} is not an array: {error}") from None
    if array.dtype.kind not in ("OUS" if wanted.kind == "O" else "biuf"):
        raise InputError(f"the input {item.name!r} takes {item.dtype}, not {array.dtype}")
    if wanted.kind == "O":
        return array.astype(str).astype(object)
    with np.errstate(all="ignore"):
        converted = array.astype(wanted, order="C", copy=False)
    kept = np.isinf(converted) == np.isinf(array) if wanted.kind == "f" else converted == array
    if not np.all(kept):
        raise InputError(
            f"the input {item.name!r} takes {item.dtype}, which cannot hold the given "
            f"{array.dtype} values"
        )
    return converted


def load(given: FeedsLike, inputs: Sequence[Input]) -> Feeds:
    names = [item.name for item in inputs]
    if isinstance(given, str | os.PathLike):
        given = read_npz(Path(given).expanduser())
        if len(names) == 1 and list(given) == ["arr_0"]:  # numpy.savez(file, array)
            given = {names[0]: given["arr_0"]}
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must be a dict or an .npz file, not {type(given).__name__}")
    if unknown := [name for name in given if name not in names]:
        raise InputError(
            f"the model has no input {listing(unknown)}: its inputs are {listing(names)}"
        )
    if missing := [name for name in names if name not in given]:
        raise InputError(f"the given inputs lack {listing(missing)}")
    return {item.name: _convert(item, given[item.name]) for item in inputs}


def pair(
    request: ShapesLike | None,
    given: FeedsLike | Sequence[FeedsLike] | None,
    inputs: Sequence[Input],
) -> list[tuple[Shapes, Feeds | None]]:
    """Each set of shapes with the user's values for it, if any. Values alone imply shapes."""
    sources: Sequence[Any] = (
        given if isinstance(given, list | tuple) else [] if given is None else [given]
    )
    pairs: list[tuple[Shapes, Feeds | None]] = []
    for feeds in (load(source, inputs) for source in sources):
        shapes = shape_rules.complete({name: a.shape for name, a in feeds.items()}, inputs)
        if any(shapes == earlier for earlier, _ in pairs):
            raise InputError(f"two sets of inputs have the shapes {shape_rules.describe(shapes)}")
        pairs.append((shapes, feeds))
    if pairs and request is None:
        return pairs
    wanted = shape_rules.resolve(request, inputs)
    for shapes, _ in pairs:
        if shapes not in wanted:
            raise InputError(
                f"the given inputs have the shapes {shape_rules.describe(shapes)}, not "
                + " or ".join(map(shape_rules.describe, wanted))
            )
    return [(s, next((feeds for own, feeds in pairs if own == s), None)) for s in wanted]


def fingerprint(feeds: Feeds) -> str:
    hasher = hashlib.sha256()
    for array in feeds.values():
        hasher.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return hasher.hexdigest()


def constant(inputs: Sequence[Input], shapes: Shapes) -> Feeds:
    """The cheapest values that most models accept, for warming a session."""
    return {
        item.name: np.full(
            shapes[item.name], "a" if item.dtype == "object" else int(not item.rows), item.dtype
        )
        for item in inputs
    }


def seeded(inputs: Sequence[Input], shapes: Shapes, seed: int) -> Iterator[Feeds]:
    """Random values and then ever tamer ones, for a model that rejects them or answers NaN."""
    for signed in (True, False):
        random = np.random.default_rng(seed)
        feeds = constant(inputs, shapes)
        for item in inputs:
            shape, kind = shapes[item.name], np.dtype(item.dtype).kind
            if kind == "O" or "mask" in item.name.lower():
                continue
            values: NDArray[Any]
            if kind == "f":
                values = random.normal(size=shape) if signed else random.uniform(0.1, 0.9, shape)
            elif kind != "b" and item.rows:
                values = random.integers(0, min(item.rows, np.iinfo(item.dtype).max), shape)
            elif signed:
                values = random.integers(0, 256 if item.dtype == "uint8" else 2, shape)
            else:
                continue
            feeds[item.name] = np.asarray(values).astype(item.dtype)
        yield feeds
    yield constant(inputs, shapes)
    yield {name: np.zeros_like(array) for name, array in constant(inputs, shapes).items()}
