"""The workspace manager, on the real rocBLAS."""

import ctypes
import gc
import shutil
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from capture_rig import DEFAULT_ARENA, LARGE, LARGE_NEED, MIB, SMALL, over_stand_in

from lanewise_kernels.capture import CaptureError, Workspace, WorkspaceTooSmallError

both_policies = pytest.mark.parametrize("policy", ["reserve", "off"])


@both_policies
@over_stand_in
def test_capture_survives_a_refusal_and_succeeds_once_reserved(rig, policy):
    stream, before = rig.stream, rig.count("live_bytes")
    with Workspace(rig.handle, policy, min_size=32 * MIB) as workspace:
        assert workspace.measure(rig.dot(LARGE)) == LARGE_NEED
        assert rig.count("launch") == 0
        with workspace.capture(stream) as graph:
            workspace.run(rig.dot(SMALL), stream=stream)
            launched = rig.count("launch")
            for attempt in (workspace.run, workspace.reserve):
                with pytest.raises(WorkspaceTooSmallError) as refusal:
                    attempt(rig.dot(LARGE), stream=stream)
            assert rig.count("launch") == launched > 0
        assert str(refusal.value) == {
            "reserve": "needs 256 MiB, has 32 MiB: reserve before capturing",
            "off": "needs 256 MiB, has 128 MiB: rocBLAS would allocate; reserve before capturing",
        }[policy]  # fmt: skip
        with graph:
            graph.replay()

        assert workspace.reserve(rig.dot(LARGE), stream=stream) >= LARGE_NEED
        assert rig.arena()[0] == (policy == "off")
        with workspace.capture(stream) as graph:
            workspace.run(rig.dot(LARGE), stream=stream)
        with graph:
            graph.replay()
    assert (rig.count("replay"), rig.faults()) == (2, {})
    assert rig.count("live_bytes") - rig.arena()[1] == before - DEFAULT_ARENA


@over_stand_in
def test_capture_keeps_an_outgrown_buffer_exactly_as_long_as_its_graph(rig):
    workspace, stream = Workspace(rig.handle, min_size=0), rig.stream
    base = rig.count("live_bytes") - DEFAULT_ARENA
    workspace.reserve(2 * MIB, stream=stream)
    workspace.reserve(4 * MIB, stream=stream)
    assert rig.count("live_bytes") == base + 4 * MIB
    with workspace.capture(stream) as old:
        assert rig.dot(SMALL)() == 0  # Not through run(): the capture holds the buffer anyway.
    workspace.reserve(8 * MIB, stream=stream)
    with workspace.capture(stream) as new:
        workspace.run(rig.dot(SMALL), stream=stream)
        old.close()
        assert rig.count("live_bytes") == base + 12 * MIB
    assert rig.count("live_bytes") == base + 8 * MIB

    workspace.close()
    new.replay()
    del new
    with Workspace(rig.handle):
        pass
    assert (rig.count("live_bytes"), rig.faults()) == (base + rig.arena()[1], {})


@over_stand_in
def test_capture_begun_by_the_caller_keeps_its_buffer_until_forgotten(rig):
    workspace, stream = Workspace(rig.handle), rig.stream
    base = rig.count("live_bytes") - DEFAULT_ARENA
    rig.begin()
    with pytest.raises(WorkspaceTooSmallError, match="has 0 bytes: reserve before capturing"):
        workspace.run(rig.dot(SMALL), stream=stream)
    rig.destroy(rig.end())

    workspace.reserve(rig.dot(SMALL), stream=stream)
    rig.begin()
    workspace.run(rig.dot(SMALL), stream=stream)
    with pytest.raises(CaptureError, match="closing would allocate"):
        workspace.close()
    graph = rig.end()
    workspace.run(rig.dot(LARGE), stream=stream)
    workspace.close()
    dropped = weakref.ref(workspace)
    del workspace
    gc.collect()
    rig.replay(graph)
    rig.destroy(graph)
    dropped().forget_graphs()
    assert (rig.count("live_bytes"), rig.faults()) == (base + rig.arena()[1], {})


@over_stand_in
def test_capture_elsewhere_in_the_process_is_never_invalidated(rig):
    workspace, other = Workspace(rig.handle), rig.new_stream()
    workspace.reserve(0, stream=rig.stream)

    def grow_in_another_thread(size):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(workspace.reserve, size, stream=other).result()

    for stream in (rig.stream, rig.hip.create("hipStreamCreateWithFlags", 0)):  # Known; blocking.
        rig.begin(stream)
        with pytest.raises(WorkspaceTooSmallError):
            grow_in_another_thread(MIB)
        rig.end(stream)
    assert rig.faults() == {}

    unknown = rig.new_stream()  # HIP cannot be asked about this one, so relaxed mode protects it.
    rig.begin(unknown)
    assert grow_in_another_thread(MIB) == DEFAULT_ARENA
    rig.end(unknown)


@over_stand_in
def test_capture_refuses_the_bind_after_somebody_else_bound_null(rig):
    workspace = Workspace(rig.handle)
    workspace.reserve(0, stream=rig.stream)
    rig.rocblas.call("rocblas_set_workspace", rig.handle, None, 0)
    assert rig.dot(SMALL)() == 0
    rig.begin()
    with pytest.raises(CaptureError, match="no workspace bound"):
        workspace.run(rig.dot(SMALL), stream=rig.stream)
    rig.end()
    assert rig.faults() == {}


@over_stand_in
def test_capture_under_off_protects_the_arena_from_growth_and_from_a_bind(rig):
    with Workspace(rig.handle, "off") as workspace:
        with workspace.capture(rig.stream) as graph:
            workspace.run(rig.dot(SMALL), stream=rig.stream)
        with pytest.raises(CaptureError, match="close that graph first"):
            workspace.run(rig.dot(LARGE), stream=rig.stream)
    with Workspace(rig.handle) as workspace:
        with pytest.raises(CaptureError, match="close that graph first"):
            workspace.reserve(0, stream=rig.stream)
        graph.replay()
        graph.close()
        workspace.run(rig.dot(LARGE), stream=rig.stream)
    assert rig.faults() == {}


def check_unusual_mode(rig, advice):
    found = rig.arena()
    with (
        Workspace(rig.handle, "off") as workspace,
        workspace.capture(rig.stream),
        pytest.raises(WorkspaceTooSmallError, match=advice),
    ):
        workspace.run(rig.dot(LARGE), stream=rig.stream)
    with Workspace(rig.handle) as workspace:
        workspace.reserve(rig.dot(LARGE), stream=rig.stream)
        with workspace.capture(rig.stream):
            workspace.run(rig.dot(LARGE), stream=rig.stream)
    assert (rig.arena()[0], rig.dot(SMALL)(), rig.faults()) == (found[0], 0, {})


@over_stand_in(ROCBLAS_DEVICE_MEMORY_SIZE=str(4 * MIB))
def test_capture_with_a_fixed_arena(rig):
    check_unusual_mode(rig, "has 4 MiB: a fixed workspace cannot grow")
    assert rig.arena() == (False, 4 * MIB)


@over_stand_in(ROCBLAS_STREAM_ORDER_ALLOC="1")
def test_capture_with_stream_ordered_allocation(rig):
    check_unusual_mode(rig, "allocates for every call")


@over_stand_in
def test_capture_refuses_a_routine_that_would_synchronise(rig):
    workspace, dot = Workspace(rig.handle), rig.dot(SMALL)
    gemm = rig.gemm(rig.data, rig.data, rig.data, 8, 8, 8)  # Leaves host pointer mode.
    workspace.run(dot, stream=rig.stream)
    with workspace.capture(rig.stream) as graph:
        with pytest.raises(CaptureError, match=r"rocblas_sdot_strided_batched .* use device"):
            workspace.run(dot.func, *dot.args, stream=rig.stream)
        rig.dot(SMALL)
        with pytest.raises(CaptureError, match=r"rocblas_sgemm .* use host"):
            workspace.run(gemm, stream=rig.stream)
    graph.replay()
    assert rig.faults() == {}


@pytest.mark.parametrize(
    ("hidden", "managed"),
    [
        ([], True),
        (["rocblas_device_malloc_alloc"], False),
        (["rocblas_set_device_memory_size", "rocblas_is_user_managing_device_memory"], False),
    ],
    ids=["all-symbols", "no-borrowing", "as-rocm-7-announced"],
)
@over_stand_in
def test_capture_leaves_a_usable_handle_whatever_symbols_there_are(rig, hidden, managed):
    for name in hidden:
        del rig.rocblas._functions[name]
    other = rig.new_stream()
    rig.rocblas.call("rocblas_set_stream", rig.handle, other)
    with Workspace(rig.handle) as workspace, workspace.capture(rig.stream) as graph:
        workspace.run(rig.dot(SMALL), stream=rig.stream)
    graph.close()
    workspace.close()
    assert rig.rocblas.get("rocblas_get_stream", rig.handle) == other
    assert rig.arena() == (managed, pytest.approx(DEFAULT_ARENA, abs=64))
    assert rig.count("live_bytes") > DEFAULT_ARENA
    assert rig.dot(LARGE if managed else SMALL)() == 0
    with pytest.raises(CaptureError, match="closed"):
        workspace.run(rig.dot(SMALL), stream=other)


@over_stand_in
def test_capture_gives_each_stream_a_buffer_from_the_callers_allocator(rig):
    given, freed = [], []

    def allocate(size):
        given.append(SimpleNamespace(ptr=rig.hip.create("hipMalloc", size)))
        return given[-1]

    other = rig.new_stream()
    with Workspace(ctypes.c_void_p(rig.handle), allocate=allocate, free=freed.append) as workspace:
        for stream in (rig.stream, SimpleNamespace(cuda_stream=other)) * 2:
            workspace.run(rig.dot(SMALL), stream=stream)
        assert (len(given), freed) == (2, [])
        waits = rig.count("sync")
        workspace.release(rig.stream)
        assert (freed, rig.count("sync")) == (given[:1], waits + 1)
        workspace.release(other)
        assert freed == given[:1]  # The handle still points at it.
        assert rig.rocblas.get("rocblas_get_stream", rig.handle) == 0
    assert freed == given


@over_stand_in
def test_capture_replayed_on_another_stream_is_ordered_with_its_own(rig):
    workspace = Workspace(rig.handle)
    with workspace.capture(rig.stream) as graph:
        workspace.run(rig.dot(SMALL), stream=rig.stream)
    graph.replay()
    assert rig.count("wait") == 0
    other = rig.new_stream()
    graph.replay(other)
    assert rig.count("wait") == 2
    with workspace.capture(rig.stream), pytest.raises(CaptureError, match="is capturing"):
        graph.replay(other)
    graph.close()
    with pytest.raises(CaptureError, match="closed"):
        graph.replay()


@over_stand_in
def test_capture_failures_are_named_and_leave_everything_usable(rig):
    workspace, stream = Workspace(rig.handle, min_size=0), rig.stream
    with pytest.raises(CaptureError, match="already has a Workspace"):
        Workspace(rig.handle)
    with pytest.raises(CaptureError, match="null stream"), workspace.capture(None):
        pass
    with pytest.raises(CaptureError, match="looking at stream 0x7"):
        workspace.run(rig.dot(SMALL), stream=7)
    with pytest.raises(CaptureError, match="cannot reserve 1024 GiB: hipMalloc failed"):
        workspace.reserve(1 << 40, stream=stream)
    with pytest.raises(ValueError, match="not -1"):
        workspace.reserve(-1, stream=stream)
    with pytest.raises(CaptureError, match=r"sdot_strided_batched failed: .*invalid_pointer"):
        workspace.run(rig.dots(0, 0, 0, 8, 1), stream=stream)
    with pytest.raises(WorkspaceTooSmallError, match="needs 256 MiB, has 2 MiB: rocBLAS did not"):
        workspace.run(rig.dot(LARGE), stream=stream, needs=0)
    with pytest.raises(ZeroDivisionError), workspace.capture(stream) as abandoned:
        workspace.run(lambda: 1 / 0, stream=stream)
    with pytest.raises(CaptureError, match="closed"):
        abandoned.replay()
    assert rig.faults() == {}
    with pytest.raises(CaptureError, match="hipStreamEndCapture"), workspace.capture(stream):
        rig.hip["hipDeviceSynchronize"]()

    with workspace.capture(stream) as graph:
        workspace.run(rig.dot(SMALL), stream=stream)
    graph.replay()


@over_stand_in
def test_capture_uses_the_loaded_rocblas_and_will_not_guess_between_two(rig):
    with tempfile.TemporaryDirectory() as folder:
        # The stand-in will do for the second copy: only its name is looked at.
        second = shutil.copy(sys.argv[1], f"{folder}/librocblas-1a2b.so.5")
        with pytest.raises(CaptureError, match="is not loaded"):
            Workspace(rig.handle, library=second)
        ctypes.CDLL(second)
    with pytest.raises(CaptureError, match=r"several copies .*librocblas-1a2b\.so\.5"):
        Workspace(rig.handle)
    assert Workspace(rig.handle, library=rig.runtime.path).measure(rig.dot(LARGE)) == LARGE_NEED
