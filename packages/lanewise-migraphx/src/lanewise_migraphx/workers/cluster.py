"""A pool of Dask workers. They share the store's file system, so no program crosses the network."""

import asyncio
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lanewise_migraphx import providers
from lanewise_migraphx.errors import Error, InputError, ProviderError, StoreError
from lanewise_migraphx.providers.base import Machine, Provider
from lanewise_migraphx.workers import jobs
from lanewise_migraphx.workers.jobs import Job, Outcome
from lanewise_migraphx.workers.pools import POLL_SECONDS, Pool, Slot
from lanewise_migraphx.workers.progress import Progress

_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class _Worker:
    host: str
    machine: Machine


def _survey(provider: str, scratch: Path) -> _Worker | Error:
    """Runs on a worker."""
    if not scratch.exists():
        return StoreError(f"it cannot see {scratch}; put the store on a shared file system")
    try:
        return _Worker(socket.gethostname(), providers.get(provider).machine)
    except Error as error:
        return error


class DaskPool(Pool):
    """Workers may come and go, as they do under dask-jobqueue. The client needs no GPU."""

    def __init__(
        self, cluster: Any, provider: Provider, scratch: Path, progress: Progress, patience: float
    ) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                "a cluster needs Dask: pip install 'lanewise-migraphx[dask]'"
            ) from None
        self._dask: Any = distributed
        self._provider, self._scratch, self._progress = provider, scratch, progress
        self._workers: dict[str, _Worker | None] = {}
        self._live: list[str] = []
        self._owns_client = not isinstance(cluster, distributed.Client)
        self._client: Any = self._connect(cluster) if self._owns_client else cluster
        try:
            self._meet_first_workers(patience)
        except BaseException:
            self.close()
            raise

    def _connect(self, cluster: Any) -> Any:
        try:
            return self._dask.Client(cluster, set_as_default=False, timeout=_CONNECT_SECONDS)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"cannot connect to the Dask cluster {cluster!r}: {error}") from None

    def _addresses(self) -> list[str]:
        try:
            return list(self._client.nthreads())
        except (OSError, RuntimeError, AttributeError) as error:
            raise ProviderError(
                f"the Dask scheduler was lost ({error}); run the same search again to resume it"
            ) from None

    def _ask(self, address: str) -> _Worker | None:
        """``None`` for a worker that has just gone."""
        try:
            found = self._client.run(_survey, self._provider.name, self._scratch, workers=[address])
        except OSError:
            return None
        except Exception as error:
            raise ProviderError(
                f"the worker {address} cannot run trials ({error}); "
                "install this release of lanewise-migraphx there"
            ) from error
        answer: _Worker | Error = found[address]
        if isinstance(answer, Error):
            raise type(answer)(f"the worker {address} cannot run trials: {answer}")
        return answer

    def _meet_first_workers(self, patience: float) -> None:
        end = time.monotonic() + patience
        while not (found := {a: worker for a in self._addresses() if (worker := self._ask(a))}):
            if time.monotonic() > end:
                raise ProviderError(f"no worker joined the cluster in {patience:g} s")
            self._progress.note("waiting for a worker")
            time.sleep(POLL_SECONDS)
        self.machine = next(iter(found.values())).machine
        self.stack = self.machine.stack(0)
        for address, worker in found.items():
            self._admit(address, worker)

    def _admit(self, address: str, worker: _Worker) -> None:
        if (stack := worker.machine.stack(0)) != self.stack:
            raise InputError(
                f"one search needs like workers, but {address} has {stack.device} with "
                f"{stack.software}, and another has {self.stack.device} with {self.stack.software}"
            )
        self._workers[address] = worker

    def _refresh(self) -> None:
        self._live = self._addresses()
        for address in self._live:
            if address not in self._workers:
                try:
                    if worker := self._ask(address):
                        self._admit(address, worker)
                except Error as error:  # a bad latecomer is no reason to abandon the search
                    self._workers[address] = None
                    self._progress.note(f"not using a worker: {error}")

    def slots(self) -> list[Slot]:
        """Each GPU once, however many workers see it. On the CPU, each worker once."""
        self._refresh()
        # In the order of arrival, so that a newcomer never takes over a GPU that is in use.
        usable = [(a, worker) for a, worker in self._workers.items() if worker and a in self._live]
        places: dict[tuple[str, str, int], tuple[int | None, str]] = {}
        for address, worker in usable:
            if not self._provider.on_gpu:
                places[worker.host, address, 0] = (None, address)
                continue
            twins: Counter[str] = Counter()  # the partitions of one GPU share its serial number
            for index, device in enumerate(worker.machine.devices):
                twins[device.serial] += 1
                if device.kind == self.stack.device:
                    place = (worker.host, device.serial, twins[device.serial])
                    places.setdefault(place, (index, address))
        crowd = Counter(host for host, _, _ in places)
        return [Slot(*where, crowd[host]) for (host, _, _), where in places.items()]

    def submit(self, slot: Slot, job: Job) -> Any:
        return self._client.submit(
            _run, job, workers=[slot.worker], allow_other_workers=False, pure=False
        )

    def wait(self, running: list[Any]) -> None:
        if not running:
            time.sleep(POLL_SECONDS)
            return
        # The two timeouts are one class only from Python 3.11.
        quiet = suppress(TimeoutError, asyncio.TimeoutError, self._dask.CancelledError)
        with quiet, self._client.as_current():
            self._dask.wait(running, POLL_SECONDS, "FIRST_COMPLETED")

    def outcome(self, slot: Slot, future: Any) -> Outcome | None:
        if not future.done() and slot.worker in self._live:
            return None
        try:
            outcome: Outcome = future.result(_CONNECT_SECONDS if future.done() else 0.01)
        except (Exception, self._dask.CancelledError) as error:
            future.cancel()
            gone = slot.worker not in self._addresses()
            cause = "was lost" if gone else f"failed: {error!r}"
            return Outcome("lost", f"the worker {slot.worker} {cause}")
        return outcome

    def close(self) -> None:
        if self._owns_client:
            self._client.close()


def _run(job: Job) -> Outcome:
    """Runs on a worker, and gives back its thread: one with several GPUs may have only one."""
    from distributed import secede

    secede()  # type: ignore[no-untyped-call]
    return jobs.run(job)
