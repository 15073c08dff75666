"""``doctor``: whether a provider can run here, and what stands in its way."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from lanewise_migraphx import environment, providers
from lanewise_migraphx.errors import Error, StoreError
from lanewise_migraphx.model.description import StrPath
from lanewise_migraphx.providers.base import GpuProvider, Provider, runtime, wheel
from lanewise_migraphx.providers.migraphx import MIGraphX
from lanewise_migraphx.store import Store


def _installed_wheels() -> list[str]:
    """Those that own the folder of the ``onnxruntime`` that is imported."""
    site = str(Path(runtime().__file__).parents[1])
    return sorted(
        f"{found.name} {found.version}"
        for found in metadata.distributions(path=[site])
        if (found.name or "").startswith("onnxruntime")
        and any(str(file) == "onnxruntime/__init__.py" for file in found.files or ())
    )


def _examine_provider(provider: Provider, found: dict[str, Any]) -> None:
    if isinstance(provider, GpuProvider):
        with suppress(Error):  # first, since they may have to be loaded before ONNX Runtime
            provider.load_libraries()
    found |= {"wheel": wheel(), "providers": runtime().get_available_providers()}
    found["installed"] = _installed_wheels()
    if len(found["installed"]) > 1:
        found["problems"].append(
            f"{' and '.join(found['installed'])} overwrite one another; "
            "uninstall them all, then install one"
        )
    if isinstance(provider, GpuProvider):
        found["libraries"] = [
            {"name": item.name, "path": item.path and str(item.path), "error": item.error}
            for item in provider.load_libraries()
        ]
    if isinstance(provider, MIGraphX):
        found["dialect"] = provider.dialect()
    found["devices"] = [device.kind for device in provider.machine.devices]
    found["precisions"] = provider.machine.precisions


def _examine_store(root: StrPath | None, found: dict[str, Any]) -> None:
    store = Store(root)
    found["store"] = str(store.root)
    nearest = next(path for path in (store.root, *store.root.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise StoreError(f"the store {store.root} cannot be written, so nothing can be compiled")


def diagnose(provider: str, store: StrPath | None) -> dict[str, Any]:
    found: dict[str, Any] = {"provider": provider, "wheel": None, "dialect": None, "store": None}
    for name in ("installed", "providers", "precisions", "libraries", "devices", "problems"):
        found[name] = []
    found["variables"] = [
        {"name": name, "value": os.environ[name], "effect": effect}
        for name, effect in environment.interfering().items()
    ]

    @contextmanager
    def check() -> Iterator[None]:
        try:
            yield
        except Error as error:
            found["problems"].append(str(error))

    with check():
        _examine_provider(providers.get(provider), found)
    with check():
        environment.exhaustive_requested(None)
    with check():
        _examine_store(store, found)
    return found
