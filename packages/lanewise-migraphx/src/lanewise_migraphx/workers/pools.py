"""Places to run jobs, one at a time on each device, and the loop that keeps them busy."""

import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lanewise_migraphx.errors import InputError, ProviderError, listing
from lanewise_migraphx.providers.base import Machine, Provider
from lanewise_migraphx.records import Stack
from lanewise_migraphx.workers import jobs, tasks
from lanewise_migraphx.workers.jobs import Job, Outcome
from lanewise_migraphx.workers.progress import Progress

POLL_SECONDS = 0.25
# A trial that takes its worker down with it must not be allowed to take them all.
_ATTEMPTS = 3
Finish = Callable[[Outcome, Path], str]
"""Takes an outcome and its job's folder, and returns a word for the progress display."""


@dataclass(frozen=True)
class Slot:
    device_id: int | None
    worker: str | None = None
    neighbours: int = field(default=1, compare=False)


class Pool(ABC):
    machine: Machine
    stack: Stack

    @abstractmethod
    def slots(self) -> list[Slot]:
        """The devices that can be reached just now."""

    @abstractmethod
    def submit(self, slot: Slot, job: Job) -> Any:
        """A future of the job's outcome."""

    @abstractmethod
    def wait(self, running: list[Any]) -> None:
        """Return when a job has ended, or after a moment."""

    @abstractmethod
    def outcome(self, slot: Slot, future: Any) -> Outcome | None:
        """``None`` while the job is running."""

    @abstractmethod
    def close(self) -> None: ...


class LocalPool(Pool):
    def __init__(self, provider: Provider, devices: Sequence[int] | None) -> None:
        self.machine = provider.machine
        kinds = [device.kind for device in self.machine.devices]
        if devices is None:
            devices = [index for index, kind in enumerate(kinds) if kind == kinds[0]]
        if not isinstance(devices, Sequence) or not devices:
            raise InputError(f"devices must list at least one GPU by number, not {devices!r}")
        stacks = [self.machine.stack(device) for device in devices]
        if len(unlike := {stack.device for stack in stacks}) > 1:
            raise InputError(f"one search needs like GPUs, not {listing(sorted(unlike))}")
        self.stack = stacks[0]
        self.devices = list(dict.fromkeys(devices))
        count = len(self.devices)
        self._slots = [Slot(i if provider.on_gpu else None, None, count) for i in self.devices]
        self._threads = futures.ThreadPoolExecutor(count)

    def slots(self) -> list[Slot]:
        return self._slots

    def submit(self, slot: Slot, job: Job) -> "futures.Future[Outcome]":
        return self._threads.submit(jobs.run, job)

    def wait(self, running: list[Any]) -> None:
        futures.wait(running, POLL_SECONDS, futures.FIRST_COMPLETED)

    def outcome(self, slot: Slot, future: "futures.Future[Outcome]") -> Outcome | None:
        return future.result() if future.done() else None

    def close(self) -> None:
        self._threads.shutdown()


@dataclass
class Order:
    label: str
    task: tasks.Task
    directory: Path
    timeout: float
    finish: Finish
    variables: dict[str, str] = field(default_factory=dict)
    attempts: int = 0


@dataclass(frozen=True)
class _Running:
    order: Order
    job: Job
    future: Any


@dataclass
class Dispatcher:
    pool: Pool
    scratch: Path
    progress: Progress
    patience: float
    """How long to go on with no device at all."""

    def run(self, orders: Iterable[Order], deadline: float = float("inf")) -> None:
        """Run the orders. What the deadline cuts short or leaves out finishes as skipped."""
        waiting = deque(orders)
        running: dict[Slot, _Running] = {}
        last_seen = time.monotonic()
        try:
            while waiting or running:
                slots, now = self.pool.slots(), time.monotonic()
                while waiting and now >= deadline:
                    skipped = Outcome("skipped", "the time budget ran out")
                    self._finish(waiting.popleft(), skipped, self.scratch)
                for slot in slots:
                    if waiting and slot not in running:
                        running[slot] = self._start(waiting.popleft(), slot, deadline - now)
                if slots or running:
                    last_seen = now
                elif waiting:
                    self._wait_for_worker(now - last_seen)
                self.pool.wait([item.future for item in running.values()])
                for slot, item in list(running.items()):
                    if outcome := self.pool.outcome(slot, item.future):
                        self._collect(item, outcome, waiting)
                        del running[slot]
        finally:
            for item in running.values():
                shutil.rmtree(item.job.folder, ignore_errors=True)  # this cancels the job

    def _wait_for_worker(self, waited: float) -> None:
        if waited > self.patience:
            raise ProviderError(
                f"the cluster has had no usable worker for {self.patience:g} s; "
                "run the same search again to resume it"
            )
        self.progress.note("waiting for a worker")

    def _start(self, order: Order, slot: Slot, time_left: float) -> _Running:
        folder = self.scratch / uuid.uuid4().hex
        jobs.stage(order.task, folder)
        timeout = min(order.timeout, time_left)
        job = Job(
            folder, timeout, order.directory, order.variables, slot.device_id, slot.neighbours
        )
        order.attempts += 1
        self.progress.started(order.label)
        return _Running(order, job, self.pool.submit(slot, job))

    def _collect(self, item: _Running, outcome: Outcome, waiting: deque[Order]) -> None:
        order = item.order
        if outcome.status == "timeout" and item.job.timeout != order.timeout:
            outcome = Outcome("skipped", "the time budget ran out while it was running")
        if outcome.status == "lost" and order.attempts < _ATTEMPTS:
            self.progress.finished(order.label, f"{outcome.detail}; it will run again", done=False)
            waiting.appendleft(order)
        else:
            self._finish(order, outcome, item.job.folder)
        shutil.rmtree(item.job.folder, ignore_errors=True)

    def _finish(self, order: Order, outcome: Outcome, folder: Path) -> None:
        self.progress.finished(order.label, order.finish(outcome, folder))
