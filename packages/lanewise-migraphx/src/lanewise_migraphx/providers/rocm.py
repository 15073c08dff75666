"""The ROCm provider, which ONNX Runtime had up to 1.22. Its program is its TunableOp results."""

import json
from pathlib import Path
from typing import Any

from lanewise_migraphx import environment
from lanewise_migraphx.model.description import Model
from lanewise_migraphx.providers.base import GpuProvider, Machine, Recipe, Session
from lanewise_migraphx.records import DEFAULT, EXHAUSTIVE, Candidate, Placement

_RESULTS = "tunable-ops.json"


class Rocm(GpuProvider):
    name = "rocm"
    ort_name = "ROCMExecutionProvider"
    install = "onnxruntime-rocm 1.22 or earlier; later releases have only the MIGraphX provider"

    def candidates(self, model: Model, machine: Machine) -> list[Candidate]:
        found = [DEFAULT, Candidate("tunable-ops", options={"tunable_op_enable": "1"}), EXHAUSTIVE]
        if "Conv" in model.operators:
            small = {"miopen_conv_use_max_workspace": "0"}
            found.insert(1, Candidate("small-workspace", options=small))
        return found

    def _open(self, recipe: Recipe, options: Any, *, search: bool) -> Session:
        settings = {"device_id": str(recipe.device_id), **recipe.candidate.options}
        if recipe.candidate.exhaustive:
            settings |= {"miopen_conv_exhaustive_search": "1", "tunable_op_enable": "1"}
        if search and "tunable_op_enable" in settings:
            settings["tunable_op_tuning_enable"] = "1"
        with environment.overridden("ORT_ROCM_", {}):
            return self._create(recipe.graph, options, settings)

    def compile(self, recipe: Recipe, options: Any) -> Session:
        return self._open(recipe, options, search=True)

    def keep(self, session: Session, program: Path, placement: Placement) -> str | None:
        results = [item for item in session.get_tuning_results() if item["results"]]
        (program / _RESULTS).write_text(json.dumps(results))
        return None

    def load(self, recipe: Recipe, options: Any) -> Session:
        session = self._open(recipe, options, search=False)
        if recipe.program and (results := json.loads((recipe.program / _RESULTS).read_text())):
            session.set_tuning_results(results, error_on_invalid=True)
        return session
