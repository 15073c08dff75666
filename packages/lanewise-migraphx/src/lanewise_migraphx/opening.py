"""Opening an entry of the store: choose its program, compile it if need be, and load it."""

import functools
import logging
import math
import warnings
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from lanewise_migraphx import environment, files, providers
from lanewise_migraphx.errors import InputError, ProviderError, SessionWarning, listing
from lanewise_migraphx.model.description import Model
from lanewise_migraphx.model.feeds import Feeds
from lanewise_migraphx.model.shapes import Shapes, describe
from lanewise_migraphx.providers.base import Machine, Provider, Recipe, Session, runtime
from lanewise_migraphx.records import (
    DEFAULT,
    EXHAUSTIVE,
    OWN_PRECISION,
    Candidate,
    Placement,
    Program,
    Verdict,
)
from lanewise_migraphx.store import Entry
from lanewise_migraphx.workers import jobs, tasks

_log = logging.getLogger("lanewise_migraphx")


@dataclass(frozen=True)
class Provenance:
    """What a session runs. It is the session's ``lanewise`` attribute."""

    candidate: str
    exhaustive: bool
    precision: str
    shapes: Shapes
    device: str
    placement: Placement
    compiled: bool
    """Whether this call compiled, or only loaded."""
    program: Path | None


def check_precision(precision: str | None, model: Model, machine: Machine) -> str:
    name = OWN_PRECISION if precision is None else str(precision).lower()
    if name in machine.precisions:  # even the model's own name: only part of it may be in that
        return name
    if name not in (OWN_PRECISION, model.precision):
        raise InputError(
            f"the {machine.provider} provider of {machine.software['onnxruntime']} cannot run this "
            f"{model.precision} model in the precision {precision!r}: choose from "
            + listing([OWN_PRECISION, *machine.precisions])
        )
    return OWN_PRECISION


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a number above 0, not {value!r}")


def _warn(message: str) -> None:
    warnings.warn(message, SessionWarning, stacklevel=5)  # the caller of session()


def _choose(entry: Entry, verdict: Verdict | None, exhaustive: bool | None) -> Candidate:
    chosen = EXHAUSTIVE if exhaustive else DEFAULT
    if verdict is None:
        return chosen
    winner = verdict.trial(verdict.winner)
    if winner and (exhaustive is None or (exhaustive and winner.candidate.exhaustive)):
        if winner.candidate == chosen or entry.program(winner.candidate):
            return winner.candidate
        _warn(
            f"the program of the stored winner {verdict.winner!r} is missing or damaged, so "
            f"{chosen.name!r} is used; tune the model again to restore it"
        )
    if (trial := verdict.trial(chosen.name)) and trial.status == "wrong":
        _warn(f"the last search found that {chosen.name!r} gives wrong results: {trial.detail}")
    return chosen


def _compile(
    entry: Entry, candidate: Candidate, device_id: int, values: Feeds, timeout: float | None
) -> Program:
    provider = providers.get(entry.stack.provider)
    what = f"{entry.model.path.name} ({describe(entry.shapes)}, {candidate.name})"
    if provider.on_gpu:
        ignored = [name for name in environment.interfering() if name != environment.EXHAUSTIVE]
        note = f", ignoring {listing(ignored)}" if ignored else ""
        _log.warning("lanewise-migraphx: compiling %s%s; this can take long", what, note)
    entry.prepare()
    with entry.store.scratch(entry.model) as scratch:
        folder = scratch / "job"
        recipe = Recipe(entry.graph, candidate, entry.precision, None)
        jobs.stage(tasks.Compile(entry.stack, recipe, values), folder)
        gpu = device_id if provider.on_gpu else None
        outcome = jobs.run(jobs.Job(folder, timeout, entry.graph.parent, {}, gpu))
        if outcome.status != "ok":
            first_run = outcome.status == "failed" and "first run" in str(outcome.detail)
            hint = tasks.NEEDS_INPUTS if first_run else ""
            raise ProviderError(f"cannot compile {what}: {outcome.detail}{hint}")
        program: Program = outcome.value
        entry.publish(program, folder / tasks.DRAFT)
    return program


@functools.cache
def _refusing_non_scalars() -> type:
    """ONNX Runtime checks every fixed shape except a scalar's."""
    base = runtime().InferenceSession

    def run(self: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        for name, value in input_feed.items():
            shape = value.shape() if callable(getattr(value, "shape", None)) else np.shape(value)
            if self.lanewise.shapes.get(name) == () and len(shape):
                raise InputError(f"the input {name!r} is pinned to a scalar, not {list(shape)}")
        return base.run(self, output_names, input_feed, run_options)

    return type(base.__name__, (base,), {"run": run})


def _load(
    entry: Entry, provider: Provider, program: Program, device_id: int, values: Feeds, new: bool
) -> Session:
    if program.not_kept:
        steering = [name for name in environment.interfering() if name.startswith("MIGRAPHX_")]
        _warn(
            f"the compiled program is not stored, so every session compiles (about "
            f"{program.compile_seconds:.3g} s): {program.not_kept}"
            + (f". It compiles here, under {listing(steering)}" if steering else "")
        )
    recipe = entry.recipe(program, device_id)
    opened = tasks.load(provider, recipe, values)
    if () in entry.shapes.values():
        opened.__class__ = _refusing_non_scalars()
    opened.lanewise = Provenance(
        program.candidate.name,
        program.candidate.exhaustive,
        entry.precision,
        entry.shapes,
        entry.stack.device,
        program.placement,
        new or bool(program.not_kept),
        recipe.program,
    )
    entry.touch()
    return opened


def open_entry(
    entry: Entry,
    device_id: int,
    *,
    verdict: Verdict | None,
    exhaustive: bool | None = None,
    given: Feeds | None = None,
    timeout: float | None = None,
) -> Session:
    """Load the chosen candidate's program, compiling it first if the store lacks it."""
    provider, store = providers.get(entry.stack.provider), entry.store
    values = given or entry.warm_up_feeds()
    with store.failures(), store.using(entry.model):
        candidate = _choose(entry, verdict, exhaustive)
        lock = entry.lock_path(candidate.key)
        with files.shared(lock):
            if stored := entry.program(candidate):
                try:
                    return _load(entry, provider, stored, device_id, values, new=False)
                except ProviderError as error:
                    # Out of GPU memory, say, is no reason to throw away hours of tuning.
                    if provider.on_gpu and not isinstance(error, tasks.RecompiledError):
                        raise
        store.create()
        with store.using(entry.model), files.locked(lock):
            # Another process may have compiled it while this one waited.
            if (program := entry.program(candidate)) and program != stored:
                return _load(entry, provider, program, device_id, values, new=False)
            entry.discard(entry.program_folder(candidate))
            if candidate == (EXHAUSTIVE if exhaustive else DEFAULT):
                program = _compile(entry, candidate, device_id, values, timeout)
                return _load(entry, provider, program, device_id, values, new=True)
    # The winner would not load. It is gone now, so the next choice is another.
    return open_entry(
        entry, device_id, verdict=verdict, exhaustive=exhaustive, given=given, timeout=timeout
    )
