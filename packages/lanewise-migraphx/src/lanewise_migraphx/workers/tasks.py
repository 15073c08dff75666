"""The work that runs in a process of its own, because it can crash or hang."""

import json
import pickle
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lanewise_migraphx import providers
from lanewise_migraphx.errors import Error, InputError, ProviderError
from lanewise_migraphx.files import contents
from lanewise_migraphx.model import feeds
from lanewise_migraphx.model.description import Input
from lanewise_migraphx.model.feeds import Feeds
from lanewise_migraphx.model.shapes import Shapes
from lanewise_migraphx.providers.base import CPU, NEVER_SILENT, Provider, Recipe, Session, runtime
from lanewise_migraphx.records import Placement, Program, Stack, Trial
from lanewise_migraphx.workers import accuracy, timing

STAGE, DRAFT, SAMPLE = "stage", "draft", "sample.pickle"
NEEDS_INPUTS = ". If the model needs particular values, pass them as inputs="


class UnplacedError(ProviderError):
    """The provider started, and then left every node to the CPU."""


def _announce(folder: Path, stage: str) -> None:
    (folder / STAGE).write_text(stage)


def _provider(stack: Stack) -> Provider:
    provider = providers.get(stack.provider)
    if (found := provider.machine.stack(0)) != stack:
        raise ProviderError(f"a new process finds {found}, where its parent has {stack}")
    return provider


def _outputs(session: Session, values: Feeds) -> accuracy.Outputs:
    pairs = zip(session.get_outputs(), session.run(None, values), strict=True)
    return dict(part for output, value in pairs for part in accuracy.flatten(output.name, value))


def _placement(profile: Path, provider: Provider) -> Placement:
    """Where the nodes ran. Only the profile says so in every generation."""
    nodes = {
        event["name"]: event["args"]
        for event in json.loads(profile.read_text(errors="replace"), strict=False)
        if event.get("cat") == "Node" and "provider" in event.get("args", {})
    }
    work = [node for node in nodes.values() if not node["op_name"].startswith("Memcpy")]
    elsewhere = Counter(node["op_name"] for node in work if node["provider"] != provider.ort_name)
    placement = Placement(len(work) - elsewhere.total(), dict(elsewhere.most_common()))
    if provider.on_gpu and not placement.nodes:
        counts = ", ".join(f"{count} {name}" for name, count in elsewhere.most_common(8))
        raise UnplacedError(
            f"{provider.ort_name} took none of the graph, so all of it would run on the CPU "
            f"({counts or 'no nodes'}). MIGraphX declines a graph with more than 10 unsupported "
            "nodes, or with only small supported parts. Export the model without those "
            f"operators, or install a later onnxruntime-migraphx. {NEVER_SILENT}"
        )
    return placement


@dataclass(frozen=True)
class Reference:
    """Find valid inputs, and the CPU provider's answer to them with no optimisation at all."""

    graph: Path
    inputs: list[Input]
    shapes: Shapes
    given: Feeds | None
    seed: int

    def run(self, folder: Path) -> Feeds | None:
        """Leaves the sample in ``folder``. Returns its inputs if no simpler ones will do."""
        _announce(folder, "running the reference on the CPU")
        ort = runtime()
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = ort.InferenceSession(str(self.graph), options, providers=[CPU])
        except Exception as error:
            raise InputError(f"the CPU provider cannot load the model: {error}") from error
        values, expected = self._sample(session)
        with (folder / SAMPLE).open("wb") as file:
            pickle.dump((values, expected), file)
        try:
            session.run(None, feeds.constant(self.inputs, self.shapes))
        except Exception:
            return values
        return None

    def _sample(self, session: Session) -> tuple[Feeds, accuracy.Outputs]:
        choices = [self.given] if self.given else feeds.seeded(self.inputs, self.shapes, self.seed)
        fallback, refusal = None, None
        for values in choices:
            try:
                expected = _outputs(session, values)
            except Exception as error:
                refusal = refusal or error
                continue
            if accuracy.all_finite(expected):
                return values, expected
            fallback = fallback or (values, expected)
        if fallback and accuracy.any_comparable(fallback[1]):
            return fallback
        cause = "every output is NaN or infinite" if fallback else refusal
        if self.given:
            raise InputError(f"the model does not run on the given inputs: {cause}")
        raise InputError(
            "the model does not run on generated inputs of these shapes; check the shapes, or "
            f"give real inputs (--inputs FILE.npz, or inputs=): {cause}"
        )


@dataclass(frozen=True)
class Compile:
    """Compile one candidate into a draft of its program's folder."""

    stack: Stack
    recipe: Recipe
    values: Feeds

    def run(self, folder: Path) -> Program:
        return self.build(folder)[0]

    def build(self, folder: Path) -> tuple[Program, Session]:
        """The program, and a warm session that is opened as every later one will be."""
        _announce(folder, "compiling")
        provider = _provider(self.stack)
        draft = folder / DRAFT / "files"
        draft.mkdir(parents=True)
        recipe = replace(self.recipe, program=draft)
        options = runtime().SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = str(folder / "profile")

        start = time.perf_counter()
        session = provider.compile(recipe, options)
        before_run = contents(draft)
        # Some graphs compile only now, and some that the provider has accepted fail only now.
        _announce(folder, "making the first run")
        session.run(None, self.values)
        seconds = time.perf_counter() - start

        placement = _placement(Path(session.end_profiling()), provider)
        not_kept = provider.keep(session, draft, placement, contents(draft) != before_run)
        if not_kept:
            for name in contents(draft):
                (draft / name).unlink()
        else:
            _announce(folder, "loading the saved program")
            del session
            session = load(provider, recipe, self.values)
        sizes = {name: size for name, (size, _) in contents(draft).items()}
        return Program(recipe.candidate, seconds, placement, sizes, not_kept), session


class RecompiledError(ProviderError):
    """The provider could not use a saved program, and compiled another in its place."""


def load(provider: Provider, recipe: Recipe, values: Feeds) -> Session:
    """A warm session, which is proved to run the saved program if there is one."""
    before = recipe.program and contents(recipe.program)
    session = provider.load(recipe, runtime().SessionOptions())
    try:
        session.run(None, values)
    except Exception as error:
        raise InputError(f"the first run failed: {error}{NEEDS_INPUTS}") from error
    if recipe.program and contents(recipe.program) != before:
        raise RecompiledError(f"the provider compiled again instead of loading {recipe.program}")
    return session


def _read_sample(path: Path) -> tuple[Feeds, accuracy.Outputs]:
    with path.open("rb") as file:
        values, expected = pickle.load(file)
    return values, expected


@dataclass(frozen=True)
class Try:
    """Compile a candidate unless its program is stored, check it, and time it roughly."""

    stack: Stack
    recipe: Recipe
    stored: Program | None
    sample: Path
    tolerance: float
    seconds: float

    def run(self, folder: Path) -> tuple[Trial, Program]:
        values, expected = _read_sample(self.sample)
        program, session = self.stored, None
        if program:
            _announce(folder, "loading the saved program")
            try:
                session = load(_provider(self.stack), self.recipe, values)
            except Error:
                program = None
        if program is None:
            program, session = Compile(self.stack, self.recipe, values).build(folder)
        _announce(folder, "checking and timing")
        error, fault = accuracy.compare(_outputs(session, values), expected, self.tolerance)
        trial = Trial(
            program.candidate, "wrong", fault, program.compile_seconds, program.placement, error
        )
        if not fault:
            times = timing.sample(_runner(session, values), self.seconds, 5)
            trial = replace(trial, status="ok", latency=timing.latency([times]))
        return trial, program


def _runner(session: Session, values: Feeds) -> "partial[Any]":
    return partial(session.run, None, values)


@dataclass(frozen=True)
class Final:
    """Time the finalists against one another, in one process on one device."""

    stack: Stack
    recipes: list[Recipe]
    sample: Path
    seconds: float

    def run(self, folder: Path) -> timing.Race:
        _announce(folder, "loading the finalists")
        values, _ = _read_sample(self.sample)
        provider = _provider(self.stack)
        runs = [_runner(load(provider, recipe, values), values) for recipe in self.recipes]
        _announce(folder, "timing the finalists")
        return timing.interleave(runs, self.seconds)


Task = Reference | Compile | Try | Final
