"""Adds to ``torch._C`` what a ROCm build has there, so that ``torch.cuda`` runs unchanged."""

import os
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.version
from torch import _C

from ci.simulator.cuda.library import command, load
from ci.simulator.cuda.streams import Event, Graph, Stream, new_pool
from ci.simulator.library import TARGET_VARIABLE

DEVICES = 2
CUDA = 1  # c10's number for the type of device.
TARGET = os.environ[TARGET_VARIABLE]
# Each target's card, its compute units, and the KiB of LDS in each.
CARDS = {
    "gfx90a": ("MI210", 104, 64),
    "gfx942": ("MI300X", 304, 64),
    "gfx950": ("MI355X", 256, 160),
}

_device, _stream = load().simulated_cuda_device, load().simulated_cuda_stream
_process = SimpleNamespace(in_bad_fork=False, blas_workspace=128 << 20)


def properties(index: int) -> SimpleNamespace:
    name, units, lds = CARDS[TARGET]
    return SimpleNamespace(
        name=f"AMD Instinct {name} (simulated)", gcnArchName=f"{TARGET}:sramecc+:xnack-",
        major=9, minor=int(TARGET[4]), multi_processor_count=units, warp_size=64,
        total_memory=192 << 30, L2_cache_size=4 << 20, regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048, max_threads_per_block=1024,
        shared_memory_per_block=lds << 10, shared_memory_per_multiprocessor=lds << 10,
        is_integrated=0, is_multi_gpu_board=0, uuid=f"simulated-{index}",
        pci_domain_id=0, pci_bus_id=index, pci_device_id=0,
    )  # fmt: skip


def initialise() -> None:
    cuda: Any = sys.modules["torch.cuda"]
    cuda._get_device_properties = properties
    cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
    for generator in cuda.default_generators:
        command("adopt_generator", generator._cdata)
    os.register_at_fork(after_in_child=lambda: setattr(_process, "in_bad_fork", True))


def exchange_device(index: int) -> int:
    return -1 if index < 0 else command("set_device", index)


def identity(index: int, stream: int) -> tuple[int, int, int]:
    return stream, _device() if index < 0 else index, CUDA


def new_storage(cls: Any, *arguments: Any, **options: Any) -> Any:
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return _C.StorageBase.__new__(cls, *arguments, **options)
    return torch.empty(arguments or (0,), dtype=torch.uint8, **options).untyped_storage()


def resize_storage(storage: Any, size: int) -> Any:
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
    load().simulated_cuda_resize(storage._cdata, size)
    return storage


def refuse_pointers(storage_address: int, message: str) -> None:
    load().simulated_cuda_refuse_pointers(storage_address, message.encode())


def empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> Any:
    """What Inductor's code allocates with."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def nothing(*arguments: Any) -> None:
    pass


def install() -> None:
    """Call this after ``torch._C`` is imported, and before ``torch.cuda`` is."""
    torch.version.hip = torch.version.rocm = "7.0.0"
    torch.UntypedStorage.__new__ = staticmethod(new_storage)  # type: ignore[method-assign]
    torch.UntypedStorage.resize_ = resize_storage  # type: ignore[assignment]
    vars(_C._dynamo.guards).update(_empty_strided_cuda=empty_strided)
    vars(_C).update(
        _has_cuda=True,
        _CudaStreamBase=Stream,
        _CudaEventBase=Event,
        _CUDAGraph=Graph,
        _CudaDeviceProperties=SimpleNamespace,
        _cudart=SimpleNamespace(cudaMemGetInfo=_C._accelerator_getMemoryInfo),
        _graph_pool_handle=new_pool,
        _host_emptyCache=nothing,
        _set_storage_data_ptr_access_error_msg=refuse_pointers,
        _cuda_init=initialise,
        _cuda_isInBadFork=lambda: _process.in_bad_fork,
        _cuda_getArchFlags=lambda: TARGET,
        _cuda_getCompiledVersion=lambda: 700,
        _cuda_getDeviceCount=lambda: DEVICES,
        _cuda_getDevice=lambda: _device(),
        _cuda_setDevice=exchange_device,
        _cuda_exchangeDevice=exchange_device,
        _cuda_maybeExchangeDevice=lambda index: exchange_device(
            index
        ),  # Dynamo wants two functions.
        _cuda_hasPrimaryContext=lambda index: True,
        _cuda_canDeviceAccessPeer=lambda index, peer: False,
        _cuda_synchronize=lambda: _C._accelerator_synchronizeDevice(_device()),
        _cuda_getCurrentRawStream=lambda index: _stream(index),
        _cuda_getCurrentStream=lambda index: identity(index, _stream(index)),
        _cuda_getDefaultStream=lambda index: identity(index, 0),
        _cuda_setStream=lambda **stream: _C._accelerator_setStream(_C.Stream(**stream)),
        _cuda_isCurrentStreamCapturing=lambda: bool(command("is_capturing")),
        _cuda_get_sync_debug_mode=lambda: command("sync_debug_mode"),
        _cuda_set_sync_debug_mode=lambda mode: command("set_sync_debug_mode", mode),
        _cuda_memoryStats=_C._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=_C._accelerator_resetPeakStats,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_emptyCache=nothing,
        _cuda_sleep=nothing,
        _cuda_resetAccumulatedMemoryStats=_C._accelerator_resetAccumulatedStats,
        _cuda_getCublasWorkspaceSize=lambda: _process.blas_workspace,
        _cuda_setCublasWorkspaceSize=lambda size: setattr(_process, "blas_workspace", size),
        _cuda_clearCublasWorkspaces=nothing,
        # `torch.compiler.reset` imports these. Inductor's own graphs, which use them, do not work.
        _cuda_CUDAAllocator_AllocatorState=object,
        _set_cached_tensors_enabled=nothing,
    )
