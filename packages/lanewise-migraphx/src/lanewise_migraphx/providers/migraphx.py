"""The MIGraphX provider, in all its generations.

Provider options differ by generation: some are refused, some ignored, and one switches fp16 on
by mistake. Variables are read by all generations each time a provider is built, they beat the
options, and unknown ones do no harm. So each setting is made by variable, in every spelling.
"""

import importlib
import importlib.util
from contextlib import suppress
from pathlib import Path
from typing import Any

from lanewise_migraphx import environment
from lanewise_migraphx.errors import ProviderError, listing
from lanewise_migraphx.model.description import Model
from lanewise_migraphx.providers.base import GpuProvider, Machine, Recipe, Session, runtime
from lanewise_migraphx.records import DEFAULT, EXHAUSTIVE, Candidate, Placement

PLUGIN = "onnxruntime_ep_migraphx"
ONE_FILE = "program.mxr"

_CONVOLUTIONS = {"Conv", "ConvTranspose", "ConvInteger", "QLinearConv"}
_PRODUCTS = {"MatMul", "Gemm", "Einsum", "MatMulInteger", "QLinearMatMul", "LSTM", "GRU", "RNN"}
_ATTENTION = {"Softmax", "Attention", "MultiHeadAttention", "GroupQueryAttention"}
_SHAPE_FROM_VALUES = {
    *("Compress", "ConstantOfShape", "Expand", "If", "Loop", "NonMaxSuppression", "NonZero"),
    *("OneHot", "Pad", "Range", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK", "Unique"),
}


def variables(recipe: Recipe, *, load: bool) -> dict[str, str]:
    """The ``ORT_MIGRAPHX_`` variables. "Off" is spelled out, as some builds default to on."""
    flags = {
        "EXHAUSTIVE_TUNE": recipe.candidate.exhaustive,
        "FP16_ENABLE": recipe.precision == "fp16",
        "BF16_ENABLE": recipe.precision == "bf16",
        "FP8_ENABLE": False,
        "INT8_ENABLE": False,
        "SAVE_COMPILED_MODEL": recipe.program is not None,
        "LOAD_COMPILED_MODEL": recipe.program is not None and load,
    }
    values = {name: str(int(flag)) for name, flag in flags.items()}
    if folder := recipe.program:
        # A failed load compiles in silence. The file that it then saves gives it away.
        saved = folder / ("recompiled.mxr" if load else ONE_FILE)
        values["MODEL_CACHE_PATH"] = values["CACHE_DIR"] = str(folder)
        values["SAVE_COMPILE_PATH"] = values["SAVE_COMPILED_PATH"] = str(saved)
        values["LOAD_COMPILE_PATH"] = values["LOAD_COMPILED_PATH"] = str(folder / ONE_FILE)
    return values


class MIGraphX(GpuProvider):
    name = "migraphx"
    ort_name = "MIGraphXExecutionProvider"
    install = (
        "onnxruntime-migraphx (ROCm 7) or onnxruntime-rocm (ROCm 6) from "
        "https://repo.radeon.com/rocm/manylinux/"
    )

    def _plugin(self) -> Path | None:
        with suppress(ProviderError):
            super().library()
            return None
        if importlib.util.find_spec(PLUGIN) is None:
            return None
        try:
            return Path(importlib.import_module(PLUGIN).get_library_path())
        except (ImportError, AttributeError, OSError) as error:
            raise ProviderError(f"the plugin {PLUGIN} is not usable: {error}") from None

    def library(self) -> Path:
        return self._plugin() or super().library()

    def dialect(self) -> str:
        """For people to read. What is kept follows from what the provider is seen to write."""
        if self._plugin():
            return "plugin: settings by option or variable; a cache folder"
        if b"COMPILED_MODEL" in self.library().read_bytes():
            return "one file: settings by variable; a cache for one partition and one shape"
        return "folder: settings by option or variable; a cache folder"

    def _precisions(self) -> list[str]:
        content = self.library().read_bytes()
        return [name for name in ("fp16", "bf16") if f"quantize_{name}".encode() in content]

    def candidates(self, model: Model, machine: Machine) -> list[Candidate]:
        operators = set(model.operators)
        convolves, multiplies = bool(operators & _CONVOLUTIONS), bool(operators & _PRODUCTS)
        attends = bool(operators & _ATTENTION) and (multiplies or "Softmax" not in operators)

        def switch(name: str, **values: str) -> Candidate:
            return Candidate(name, switches={f"MIGRAPHX_{k}": v for k, v in values.items()})

        largest = {"MIGRAPHX_MLIR_TUNE_EXHAUSTIVE": "1"}
        worth = [
            (True, DEFAULT),
            (convolves, switch("nhwc", ENABLE_NHWC="1")),
            (multiplies, switch("rocblas", SET_GEMM_PROVIDER="rocblas")),
            (multiplies, switch("hipblaslt", SET_GEMM_PROVIDER="hipblaslt")),
            (attends, switch("mlir-attention", MLIR_USE_SPECIFIC_OPS="attention")),
            (convolves or multiplies, switch("mlir-fusion", ENABLE_MLIR_INPUT_FUSION="1")),
            (convolves or multiplies, switch("mlir-split-k", MLIR_ENABLE_SPLITK="1")),
            (True, EXHAUSTIVE),
            (convolves or multiplies, Candidate("exhaustive-mlir", True, switches=largest)),
        ]
        return [candidate for applies, candidate in worth if applies]

    def compile(self, recipe: Recipe, options: Any) -> Session:
        return self._open(recipe, options, variables(recipe, load=False))

    def load(self, recipe: Recipe, options: Any) -> Session:
        return self._open(recipe, options, variables(recipe, load=True))

    def _open(self, recipe: Recipe, options: Any, values: dict[str, str]) -> Session:
        settings = {"device_id": str(recipe.device_id)} if recipe.device_id else {}
        plugin = self._plugin()
        with environment.overridden("ORT_MIGRAPHX_", values):
            if plugin:
                device = self._plugin_device(plugin, recipe.device_id)
                options.add_provider_for_devices([device], settings)
            session = self._create(recipe.graph, options, None if plugin else settings)
        # From 1.23 these are the values in force. Earlier builds echo under other names.
        effective = session.get_provider_options().get(self.ort_name, {})
        for name in ("EXHAUSTIVE_TUNE", "FP16_ENABLE", "BF16_ENABLE"):
            found = effective.get(f"migraphx_{name.lower()}", values[name])
            if (found.lower() in ("1", "true")) != (values[name] == "1"):
                raise ProviderError(f"the provider ignored ORT_MIGRAPHX_{name}={values[name]}")
        return session

    def _plugin_device(self, plugin: Path, device_id: int) -> Any:
        ort = runtime()
        if not hasattr(ort, "get_ep_devices"):
            raise ProviderError(f"the plugin {PLUGIN} needs onnxruntime 1.24 or later")

        def offered() -> list[Any]:
            return [device for device in ort.get_ep_devices() if device.ep_name == self.ort_name]

        if not offered():
            try:
                ort.register_execution_provider_library(self.ort_name, str(plugin))
            except Exception as error:
                raise ProviderError(f"the plugin {plugin} cannot be loaded: {error}") from error
        if device_id >= len(devices := offered()):
            raise ProviderError(f"the plugin {PLUGIN} offers no GPU {device_id}")
        return devices[device_id]

    def keep(
        self, session: Session, program: Path, placement: Placement, deferred: bool
    ) -> str | None:
        if not any(program.glob("*.mxr")):
            return "the provider saved no program"
        if (program / ONE_FILE).exists() and (placement.nodes > 1 or placement.on_cpu):
            return (
                "the graph is split, and this provider's one-file cache would serve one part's "
                "program for another (onnxruntime-migraphx 1.23 and later can keep it)"
            )
        # The provider's file names do not tell shapes apart, and pinning cannot fix these.
        if deferred and (varying := sorted(_SHAPE_FROM_VALUES & set(placement.on_cpu))):
            return (
                f"shapes inside the graph depend on the data ({listing(varying)}), and the "
                "provider's cache would serve one shape's program for another"
            )
        return None
