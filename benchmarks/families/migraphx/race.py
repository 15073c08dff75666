"""The measurements of the migraphx family."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import numpy as np

import lanewise_migraphx
from benchmarks.families.migraphx import models
from benchmarks.harness import Contestant, Measurement, Run, Skip, WrongResult, race

_TOLERANCE = 1e-3
_GPU_BUDGET_SECONDS = 600


class _Problem:
    def __init__(self, name: str, run: Run, folder: Path) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise Skip("needs onnxruntime") from None
        self.ort, self.run, self.store = onnxruntime, run, folder / "store"
        self.provider, self.label = (
            ("migraphx", "MIGraphX") if run.device == "gpu" else ("cpu", "CPU")
        )
        if f"{self.label}ExecutionProvider" not in self.ort.get_available_providers():
            raise Skip("needs an ONNX Runtime wheel with the MIGraphX provider")
        self.model, self.feeds = models.build(name, folder)
        self.shapes = {name: array.shape for name, array in self.feeds.items()}
        options = self.ort.SessionOptions()
        options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        reference = self.ort.InferenceSession(self.model, options, ["CPUExecutionProvider"])
        self.expected = reference.run(None, self.feeds)[0]

    def error(self, session: Any) -> float:
        difference = session.run(None, self.feeds)[0] - self.expected
        return float(np.abs(difference).max() / np.abs(self.expected).max())

    def plain(self) -> Any:
        """What users do today, up to their first result."""
        name = f"{self.label}ExecutionProvider"
        session = self.ort.InferenceSession(self.model, providers=[name])
        if name not in session.get_providers():
            raise Skip(f"{name} does not start here")
        session.run(None, self.feeds)
        return session

    def ours(self, store: Path | None = None) -> Any:
        return lanewise_migraphx.session(
            self.model,
            self.shapes,
            provider=self.provider,
            exhaustive_tune=False,
            store=store or self.store,
        )

    def running(self, name: str, session: Any) -> Contestant:
        call = partial(session.run, None, self.feeds)
        return Contestant(name, call, check=partial(self.error, session))

    def starting(
        self, name: str, start: Callable[[], Any], reset: Callable[[], object] = lambda: None
    ) -> Contestant:
        # Closing a session is no part of starting one, so that happens off the clock.
        opened: list[Any] = []

        def prepare() -> None:
            opened.clear()
            reset()

        return Contestant(
            name, lambda: opened.append(start()), lambda: self.error(start()), prepare
        )

    def race(
        self, ours: Contestant, stock: Contestant, note: str = "", **effort: Any
    ) -> Measurement:
        note = f"{self.label} provider{note}"
        return race(
            self.run, ours, stock, tolerance=_TOLERANCE, device_events=False, note=note, **effort
        )


def _row(measure: Callable[[_Problem], Measurement]) -> Callable[[str, Run], Measurement]:
    @wraps(measure)
    def in_a_folder(name: str, run: Run) -> Measurement:
        with tempfile.TemporaryDirectory() as folder:
            return measure(_Problem(name, run, Path(folder)))

    return in_a_folder


@_row
def tuned(problem: _Problem) -> Measurement:
    stock = problem.running("InferenceSession", problem.plain())
    report = lanewise_migraphx.tune(
        problem.model,
        inputs=problem.feeds,
        provider=problem.provider,
        store=problem.store,
        candidates=[] if problem.run.smoke else None,
        budget=_GPU_BUDGET_SECONDS * (6 if problem.run.full else 1),
        measure=1.0 if problem.run.full else 0.2,
        progress=False,
    )
    verdict = report.verdict()
    if not report.ok:
        raise WrongResult(verdict.summary)
    note = f"; winner: {verdict.winner}" + ("" if verdict.complete else ", of a partial search")
    return problem.race(problem.running("Lanewise", report.session()), stock, note, seconds=1.0)


@_row
def untuned(problem: _Problem) -> Measurement:
    stock = problem.running("InferenceSession", problem.plain())
    # The target is within 5%, which a few rounds on a shared machine cannot resolve.
    return problem.race(problem.running("Lanewise", problem.ours()), stock, min_rounds=25)


@_row
def warm(problem: _Problem) -> Measurement:
    stock = problem.starting("InferenceSession and a run", problem.plain)
    return problem.race(
        problem.starting("Lanewise", problem.ours), stock, seconds=1.0, min_rounds=3
    )


@_row
def cold_to_warm(problem: _Problem) -> Measurement:
    empty = problem.store.with_name("empty")
    clear = partial(shutil.rmtree, empty, ignore_errors=True)
    cold = problem.starting("cold session()", partial(problem.ours, empty), clear)
    return problem.race(problem.starting("Lanewise", problem.ours), cold, seconds=0.5, min_rounds=3)
