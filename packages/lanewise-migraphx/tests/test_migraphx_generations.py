"""Generations that have no wheel to test with, against a STAND-IN that follows their source."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from lanewise_migraphx import ProviderError
from lanewise_migraphx.model.identity import identify
from lanewise_migraphx.opening import check_precision
from lanewise_migraphx.providers.base import Machine, Recipe
from lanewise_migraphx.providers.migraphx import ONE_FILE, PLUGIN, MIGraphX
from lanewise_migraphx.providers.rocm import Rocm
from lanewise_migraphx.records import DEFAULT, EXHAUSTIVE, Placement

NAME = MIGraphX.ort_name
# The variable that each reads for where to find a saved program, and what it must then hold.
GENERATIONS = {
    "upstream 1.20 to 1.22": ("LOAD_COMPILE_PATH", ONE_FILE),
    "AMD's for ROCm 6.3": ("LOAD_COMPILED_PATH", ONE_FILE),
    "AMD's for ROCm 6.4 and 7.0": ("MODEL_CACHE_PATH", ""),
    "plugin": ("CACHE_DIR", ""),
}


class StandInSession:
    effective = None
    falls_back = False

    def __init__(self, graph, options, providers, **switches):
        self.variables = {
            name.removeprefix("ORT_MIGRAPHX_"): value
            for name, value in os.environ.items()
            if name.startswith("ORT_MIGRAPHX_")
        }
        ((self.name, self.settings),) = providers or options.added
        self.tuning_results = [{"ep": self.name, "results": {"gemm": {"shape": 7}}}]
        self.can_fall_back, self.replayed = True, None

    def get_providers(self):
        return ["CPUExecutionProvider"] if self.falls_back else [self.name]

    def get_provider_options(self):
        return {self.name: self.effective or {"migx_exhaustive_tune": "1"}}

    def disable_fallback(self):
        self.can_fall_back = False

    def get_tuning_results(self):
        return self.tuning_results

    def set_tuning_results(self, results, *, error_on_invalid):
        self.replayed = results


class StandInOptions:
    def add_provider_for_devices(self, devices, settings):
        self.added = [(device.ep_name, settings) for device in devices]


@pytest.fixture
def ort(monkeypatch, tmp_path):
    (tmp_path / "capi").mkdir()
    (tmp_path / "capi" / "libonnxruntime_providers_migraphx.so").touch()
    devices = []
    module = SimpleNamespace(
        __file__=str(tmp_path / "__init__.py"),
        __version__="0",
        InferenceSession=type("Session", (StandInSession,), {}),
        get_available_providers=lambda: [NAME],
        get_ep_devices=lambda: devices,
        register_execution_provider_library=lambda name, path: devices.append(
            SimpleNamespace(ep_name=name)
        ),
    )
    monkeypatch.setitem(sys.modules, "onnxruntime", module)
    return module


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("candidate", [DEFAULT, EXHAUSTIVE], ids=lambda c: c.name)
def test_settings_reach_every_generation(ort, monkeypatch, tmp_path, generation, candidate):
    if generation == "plugin":
        ort.get_available_providers = list
        (tmp_path / f"{PLUGIN}.py").write_text("def get_library_path(): return 'plugin.so'")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, PLUGIN, None)  # so that it is forgotten afterwards
        del sys.modules[PLUGIN]
    monkeypatch.setenv("ORT_MIGRAPHX_EXHAUSTIVE_TUNE", "true")  # the provider would throw on this
    monkeypatch.setenv("ORT_MIGRAPHX_FORCE_RECOMPILE", "1")
    before = dict(os.environ)
    recipe = Recipe(Path("m.onnx"), candidate, "fp16", tmp_path, 0)
    session = MIGraphX().load(recipe, StandInOptions())

    variable, file = GENERATIONS[generation]
    assert session.variables[variable] == str(tmp_path / file)
    assert session.variables["EXHAUSTIVE_TUNE"] == str(int(candidate.exhaustive))
    assert (session.variables["FP16_ENABLE"], session.variables["BF16_ENABLE"]) == ("1", "0")
    assert "FORCE_RECOMPILE" not in session.variables
    assert (session.name, session.settings, session.can_fall_back) == (NAME, {}, False)
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"falls_back": True}, "fell back to the CPU"),
        ({"effective": {"migraphx_exhaustive_tune": "0"}}, "ignored ORT_MIGRAPHX_EXHAUSTIVE_TUNE"),
    ],
)
def test_a_session_that_is_not_what_was_asked_for_is_an_error(ort, fault, message):
    ort.InferenceSession = type("Session", (StandInSession,), fault)
    before = dict(os.environ)
    with pytest.raises(ProviderError, match=message):
        MIGraphX().compile(Recipe(Path("m.onnx"), EXHAUSTIVE, "model", None), StandInOptions())
    assert dict(os.environ) == before


def test_a_wheel_with_only_the_rocm_provider_points_to_it(ort):
    ort.get_available_providers = lambda: [Rocm.ort_name]
    with pytest.raises(ProviderError, match="--provider rocm"):
        MIGraphX().library()


def test_the_rocm_provider_searches_once_and_replays_the_results(ort, tmp_path):
    recipe = Recipe(Path("m.onnx"), EXHAUSTIVE, "model", tmp_path, 1)
    searching = Rocm().compile(recipe, StandInOptions())
    assert searching.settings == {
        "device_id": "1",
        "miopen_conv_exhaustive_search": "1",
        "tunable_op_enable": "1",
        "tunable_op_tuning_enable": "1",
    }
    assert Rocm().keep(searching, tmp_path, Placement(1, {}), deferred=False) is None
    later = Rocm().load(recipe, StandInOptions())
    assert "tunable_op_tuning_enable" not in later.settings
    assert later.replayed == searching.tuning_results


def test_programs_whose_inner_shapes_follow_the_data_are_not_kept(tmp_path):
    (tmp_path / "20f00-1-2-0.mxr").touch()
    placement = Placement(2, {"NonZero": 1})
    assert "depend on the data" in MIGraphX().keep(None, tmp_path, placement, deferred=True)
    assert MIGraphX().keep(None, tmp_path, placement, deferred=False) is None


def test_a_model_that_is_partly_fp16_is_still_lowered_on_request(model):
    machine = Machine("migraphx", {}, [], ["fp16"])
    assert check_precision("fp32", identify(model), machine) == "model"
    assert check_precision("FP16", replace(identify(model), precision="fp16"), machine) == "fp16"


def test_only_switches_that_can_matter_are_tried(model):
    names = [candidate.name for candidate in MIGraphX().candidates(identify(model), None)]
    assert (names[0], names[-2:]) == ("default", ["exhaustive", "exhaustive-mlir"])
    assert "rocblas" in names
    assert not {"nhwc", "mlir-attention"} & set(names)
