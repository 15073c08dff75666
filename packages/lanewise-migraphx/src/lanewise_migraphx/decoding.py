"""From JSON to dataclasses, refusing any value of the wrong type."""

import dataclasses
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

T = TypeVar("T")


def decode(kind: type[T], value: object) -> T:
    """Raises ``TypeError`` unless ``value`` is what ``dataclasses.asdict`` makes of a ``kind``."""
    decoded: T = _decode(kind, value)
    return decoded


def _decode(kind: Any, value: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for part in parts:
            try:
                return _decode(part, value)
            except TypeError:
                continue
    elif origin is Literal:
        if value in parts:
            return value
    elif origin in (list, tuple) and isinstance(value, list):
        return origin(_decode(parts[0], item) for item in value)
    elif origin is dict and isinstance(value, dict):
        return {key: _decode(parts[1], item) for key, item in value.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        types = {field.name: field.type for field in dataclasses.fields(kind)}
        return kind(**{name: _decode(types.get(name), item) for name, item in value.items()})
    elif kind is Path and isinstance(value, str):
        return Path(value)
    elif type(value) is kind or (kind is float and type(value) is int):
        return value
    raise TypeError(f"{value!r} is not a {kind}")
