"""Run a test on the real rocBLAS over the HIP stand-in, in a process of its own.

The stand-in runs no kernels. Nothing here says anything about a GPU's results or speed.
"""

import ctypes
import inspect
import json
import os
import runpy
import sys
from collections import Counter
from functools import partial, wraps
from pathlib import Path

import numpy as np
import pytest

from lanewise_kernels.capture.blas_session import BlasSession
from lanewise_kernels.capture.runtime import Runtime

MIB = 1 << 20
DEFAULT_ARENA = 128 * MIB
# Batches of a 2^24-long dot product: each takes 32 KiB of scratch, and 8,192 outgrow the arena.
LENGTH, SMALL, LARGE = 1 << 24, 16, 8192
LARGE_NEED = 268_468_224
GLOBAL, THREAD_LOCAL = 0, 1
FAULTS = (
    *("malloc_in_capture", "free_in_capture", "sync_in_capture"),
    *("free_under_graph", "replay_of_freed"),
)
ROOT = Path(__file__).parents[4]


def over_stand_in(test=None, **environ):
    """Decorates ``test(rig, ...)``. Its other parameters must be JSON."""
    if test is None:
        return partial(over_stand_in, **environ)

    @pytest.mark.rocm
    @wraps(test)
    def in_subprocess(rocm_stack, **parameters):
        libraries = rocm_stack.hip_stand_in(), rocm_stack.library("rocblas")
        target = inspect.getfile(test), test.__name__, json.dumps(parameters)
        # The module is imported, not run as __main__, so that the test sees the same classes.
        main = "import capture_rig; capture_rig.main()"
        path = [str(Path(__file__).parent), str(ROOT), os.environ.get("PYTHONPATH", "")]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("ROCBLAS_")}
        done = rocm_stack.run(
            [sys.executable, "-c", main, *libraries, *target],
            env={**inherited, "PYTHONPATH": os.pathsep.join(filter(None, path)), **environ},
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    rig, *others = inspect.signature(test).parameters.values()
    in_subprocess.__signature__ = inspect.Signature([rig.replace(name="rocm_stack"), *others])
    return in_subprocess


def main():
    stand_in, rocblas, file, name, parameters = sys.argv[1:]
    ctypes.CDLL(stand_in, ctypes.RTLD_GLOBAL)
    ctypes.CDLL(rocblas)
    runpy.run_path(file)[name].__wrapped__(Rig(Runtime.loaded()), **json.loads(parameters))


class Rig(BlasSession):
    """A handle and a stream, with the stand-in's tallies and captures made by hand."""

    def __init__(self, runtime):
        super().__init__(runtime)
        self.runtime = runtime
        self.data = self.upload(np.zeros(LARGE * 4, np.float32))
        self._count = ctypes.CDLL(None).hipStandInCount
        self._count.restype = ctypes.c_long

    def count(self, name):
        return self._count(name.encode())

    def faults(self):
        return dict(+Counter({name: self.count(name) for name in FAULTS}))

    def dot(self, batches):
        return self.dots(self.data, self.data, self.data, LENGTH, batches)

    def unheeding_gemm(self, name=None):
        """A STAND-IN for a GEMM on rocBLAS's hipBLASLt route, which launches even in a size query.

        Returns the call, as a native routine if it is named, and the streams on which it has run.
        """
        ran = []
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ran.append)

        def launch():
            stream = ctypes.c_void_p(self.rocblas.get("rocblas_get_stream", self.handle))
            return ctypes.CDLL(None).hipLaunchHostFunc(stream, work, stream)

        if name:
            launch = ctypes.CFUNCTYPE(ctypes.c_int)(launch)
            launch.__name__ = name
        return launch, ran

    def own_stream(self):
        """One that the test destroys itself."""
        return self.hip.create("hipStreamCreateWithFlags", 1)

    def arena(self):
        managed = self.rocblas["rocblas_is_managing_device_memory"](self.handle)
        return managed, self.rocblas.get("rocblas_get_device_memory_size", self.handle)

    def begin(self, stream=None, mode=GLOBAL):
        self.hip.call("hipStreamBeginCapture", stream or self.stream, mode)

    def end(self, stream=None):
        """Raises if the capture was invalidated."""
        graph = self.hip.get("hipStreamEndCapture", stream or self.stream)
        executable = self.hip.create("hipGraphInstantiate", graph, None, None, 0)
        self.hip.call("hipGraphDestroy", graph)
        return executable

    def replay(self, executable):
        self.hip.call("hipGraphLaunch", executable, self.stream)

    def destroy(self, executable):
        self.hip.call("hipGraphExecDestroy", executable)


class HostArithmeticStandIn(BlasSession):
    """Stands in for the kernels too: NumPy does each call's arithmetic, in stream order."""

    def dots(self, x, y, out, length, count):
        def compute():
            _view(out, count)[:] = (_view(x, count, length) * _view(y, count, length)).sum(1)

        return self._with(compute, super().dots(x, y, out, length, count))

    def gemm(self, a, b, out, m, n, k):
        """Only converts the arguments: GEMM needs gigabytes of GPU code that the stack omits."""
        real = super().gemm(a, b, out, m, n, k)
        assert real.func(None, *real.args[1:]) == 1  # rocblas_status_invalid_handle
        _, _, _, rows, columns, inner, _, left, _, right, _, _, result, _ = real.args

        def compute():  # Column-major, as rocBLAS would read the arguments.
            product = _view(left, inner, rows).T @ _view(right, columns, inner).T
            _view(result, columns, rows).T[:] = product

        return self._with(compute, lambda: 0)

    def _with(self, compute, routine):
        process = ctypes.CDLL(None)
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: compute())
        querying = ctypes.CDLL(Runtime.loaded().path).rocblas_is_device_memory_size_query
        querying.restype = ctypes.c_bool

        def call():
            if not querying(ctypes.c_void_p(self.handle)):
                stream = self.rocblas.get("rocblas_get_stream", self.handle)
                process.hipLaunchHostFunc(ctypes.c_void_p(stream), callback, None)
            return routine()

        self.callback(lambda: callback)  # Graphs call it for as long as the session lasts.
        return call


def _view(address, *shape):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)
