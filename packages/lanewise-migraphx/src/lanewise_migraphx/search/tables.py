"""Verdicts as people read them."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType

from lanewise_migraphx.drawing import grid, plain
from lanewise_migraphx.model.shapes import describe
from lanewise_migraphx.records import OWN_PRECISION, Placement, Stack, Trial, Verdict


def _number(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _placement(placement: Placement | None) -> str:
    if placement is None:
        return ""
    on_cpu = sum(placement.on_cpu.values())
    return f"{placement.nodes}" + (f" +{on_cpu} CPU" if on_cpu else "")


def _row(trial: Trial, winner: str | None) -> list[object]:
    name, latency = trial.candidate.name, trial.latency
    times = (latency.p50_ms, latency.p90_ms, latency.p99_ms) if latency else (None,) * 3
    return [
        plain(name, "bold" if name == winner else ""),
        "winner" if name == winner else "finalist" if trial.finalist else trial.status,
        *(_number(time, "{:.3g}" if (time or 0) < 100 else "{:.0f}") for time in times),
        _number(trial.speedup, "{:.2f}x"),
        _number(trial.compile_seconds, "{:,.1f}"),
        _number(trial.error, "{:.0e}"),
        _placement(trial.placement),
        _number(trial.runs_to_repay, "{:,}"),
    ]


def _verdict(verdict: Verdict) -> Iterator[RenderableType]:
    own = verdict.precision == OWN_PRECISION
    yield plain(
        f"\n{describe(verdict.shapes)}; {'own precision' if own else verdict.precision}; "
        f"{verdict.inputs} inputs; "
        + (f"tolerance {verdict.tolerance:g}" if verdict.checked else "not checked")
    )
    figures = ["p50 ms", "p90 ms", "p99 ms", "speed", "compile s", "error", "nodes", "repaid in"]
    rows = [_row(trial, verdict.winner) for trial in verdict.trials]
    table = grid(["candidate", "outcome"], [name.replace(" ", "\n") for name in figures], rows)
    table.padding, table.show_edge = 0, False  # so that it fits 80 columns
    yield table
    for trial in verdict.trials:
        if trial.detail:
            yield plain(f"{trial.candidate.name}: {trial.detail}")
    winner = verdict.trial(verdict.winner)
    if winner and winner.placement and (on_cpu := winner.placement.on_cpu):
        yield plain("On the CPU: " + ", ".join(f"{n} {name}" for name, n in on_cpu.items()))
    if verdict.not_kept:
        yield plain(f"No program is stored, so every session compiles: {verdict.not_kept}.")
    yield plain(verdict.summary, "bold")


def verdict_tables(model: Path, stack: Stack, verdicts: list[Verdict]) -> Iterator[RenderableType]:
    yield plain(model, "bold")
    yield plain(f"{stack.provider} provider, {stack.software['onnxruntime']}, {stack.device}")
    for verdict in verdicts:
        yield from _verdict(verdict)
