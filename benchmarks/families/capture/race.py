"""Race a replayed rocBLAS step against its eager calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import Contestant, Measurement, Run, Skip, race
from lanewise_kernels.capture import Workspace
from lanewise_kernels.capture.blas_session import BlasSession
from lanewise_kernels.capture.probe import gpu_torch, load_rocblas

CALLS = 32
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Step:
    """Each call writes its own part of ``out``, so a dropped one shows."""

    calls: list[Callable[[], Any]]
    out: int
    expected: NDArray[np.float64]


def open_session() -> BlasSession:
    torch = gpu_torch()
    if not (torch and torch.version.hip and (runtime := load_rocblas())):
        raise Skip("not measured: this GPU has no rocBLAS")
    return BlasSession(runtime)


def measure(session: BlasSession, name: str, policy: Any, run: Run) -> Measurement:
    step, stream = _gemms(session) if name == "gemms" else _dots(session), session.stream
    workspace = session.enter_context(Workspace(session.handle, policy))

    def direct() -> None:
        for call in step.calls:
            session.rocblas.check(call(), name)

    def guarded() -> None:
        for call in step.calls:
            workspace.run(call, stream=stream)

    def contestant(label: str, launch: Callable[[], None]) -> Contestant:
        def call() -> None:
            launch()
            session.wait()

        def check() -> float:
            session.upload(np.full(step.expected.size, np.nan, np.float32), step.out)
            call()
            error = session.download(step.out, step.expected.size) - step.expected.ravel()
            return float(np.abs(error).max() / np.abs(step.expected).max())

        return Contestant(label, call, check)

    guarded()  # Reserves, and loads the kernels.
    with workspace.capture(stream) as graph:
        guarded()
    with graph:
        return race(
            run,
            contestant("replayed", graph.replay),
            contestant("eager", direct),
            extras=[contestant("eager, through Workspace.run", guarded)],
            tolerance=TOLERANCE,
            device_events=False,
        )


def _gemms(session: BlasSession, m: int = 32, n: int = 1024, k: int = 1024) -> Step:
    random = np.random.default_rng(0)
    a, b = random.random((CALLS, m, k), np.float32), random.random((k, n), np.float32)
    weights, out = session.upload(b), session.upload(np.zeros((CALLS, m, n), np.float32))
    calls = [
        session.gemm(session.upload(rows), weights, out + 4 * m * n * i, m, n, k)
        for i, rows in enumerate(a)
    ]
    return Step([*calls], out, a.astype(np.float64) @ b)


def _dots(session: BlasSession, length: int = 1 << 14, count: int = 64) -> Step:
    a, b = np.random.default_rng(0).random((2, count, length), np.float32)
    x, y, out = map(session.upload, (a, b, np.zeros((CALLS, count), np.float32)))
    calls = [session.dots(x, y, out + 4 * count * i, length, count) for i in range(CALLS)]
    return Step([*calls], out, np.tile((a.astype(np.float64) * b).sum(1), CALLS))
