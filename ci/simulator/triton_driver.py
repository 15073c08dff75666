"""Make Triton's own AMD driver compile for the simulator, and launch on it with CPU tensors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.amd.driver import HIPDriver

from ci.simulator import library
from lanewise_kernels import devices


@dataclass(frozen=True)
class ExecutedLaunch:
    kernel: str
    stream: int
    counts: library.Counts


_QUICK_COPY_BYTES = 65_536
_watchers: list[list[ExecutedLaunch]] = []


def attach() -> None:
    """From now on, ``use_backend("triton")`` runs CPU tensors through the target's machine code."""
    driver = HIPDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device=None: 0
    if library.settings().execute:
        driver.launcher_cls = _checking(driver.launcher_cls)
    else:
        _skip_torchs_launches()
    triton.runtime.driver.set_active(driver)
    devices.attach_simulator(devices.TARGETS[driver.get_current_target().arch])


@contextmanager
def executed_launches() -> Iterator[list[ExecutedLaunch]]:
    """Collects each Triton launch of the block, with its own counts."""
    _watchers.append([])
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def _checking(make_launcher: Any) -> Any:
    def make_checking_launcher(source: Any, metadata: Any) -> Any:
        launcher = make_launcher(source, metadata)

        def launch(x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
            _lend(arguments)
            with library.counting() as counts:
                launcher(x, y, z, stream, *arguments)
            for launches in _watchers:
                launches.append(ExecutedLaunch(metadata.name, stream, counts))

        return launch

    return make_checking_launcher


def _lend(argument: Any) -> None:
    """A kernel may touch the storage of the tensors that it is given, and nothing else."""
    if isinstance(argument, tuple):
        for item in argument:
            _lend(item)
    elif isinstance(argument, torch.Tensor):
        # Asking for `data_ptr` would count as a write to a tensor that is copied on write.
        address = getattr(argument, "const_data_ptr", argument.data_ptr)()
        start = address - argument.storage_offset() * argument.itemsize
        library.load().simulator_lend(start, argument.untyped_storage().nbytes())
    elif hasattr(argument, "data_ptr"):  # Triton's convention for a pointer into a tensor.
        _lend(argument.base)


def _skip_torchs_launches() -> None:
    """On a GPU, what we ask torch for is launches too: a sort, an assertion, a copy of the logits.

    Here they would take the CPU's time, on the garbage that skipped kernels leave. So they get next
    to nothing to do, which keeps the cost of calling them and of allocating their results.
    """
    sort, assert_async, clone = torch.sort, torch._assert_async, torch.Tensor.clone
    holds = torch.ones((), dtype=torch.int32)

    def called_by_a_launcher() -> bool:
        module: str = sys._getframe(2).f_globals.get("__name__", "")
        return module.startswith("lanewise_kernels.") and module.endswith((".gpu", "._memory"))

    def skipping_clone(tensor: Any, *arguments: Any, **options: Any) -> Any:
        if not called_by_a_launcher() or tensor.nbytes < _QUICK_COPY_BYTES:
            return clone(tensor, *arguments, **options)
        copy = tensor._lazy_clone()  # For the node in the graph that a clone would have.
        copy.data = torch.empty_like(tensor, *arguments, **options)
        return copy

    def skipping_sort(keys: Any, *arguments: Any, **options: Any) -> Any:
        if not called_by_a_launcher():
            return sort(keys, *arguments, **options)
        sort(holds, *arguments, **options)
        return torch.empty_like(keys), torch.empty_like(keys, dtype=torch.int64)

    def skipping_assert(flag: Any, *message: Any) -> None:
        assert_async(holds if called_by_a_launcher() else flag, *message)

    vars(torch).update(sort=skipping_sort, _assert_async=skipping_assert)
    torch.Tensor.clone = skipping_clone  # type: ignore[assignment]
