"""What goes wrong on the real rocBLAS without Lanewise. These also prove that the tallies work."""

import os
import resource

import pytest
from capture_rig import DEFAULT_ARENA, LARGE, MIB, SMALL, over_stand_in

from lanewise_kernels.capture import CaptureError

MEMORY_ERROR, RELAXED = 5, 2


def assert_capture_is_ruined(rig):
    with pytest.raises(CaptureError, match=r"\(901\)"):
        rig.end()


@over_stand_in
def test_capture_hazard_growing_the_arena_frees_inside_the_capture(rig):
    assert rig.arena() == (True, DEFAULT_ARENA)
    rig.rocblas.call("rocblas_set_stream", rig.handle, rig.stream)
    rig.begin()
    assert rig.dot(LARGE)() == MEMORY_ERROR
    assert rig.faults() == {"free_in_capture": 1}
    assert_capture_is_ruined(rig)


@over_stand_in
def test_capture_hazard_binding_null_makes_rocblas_allocate_and_the_next_bind_free(rig):
    bind = rig.rocblas["rocblas_set_workspace"]
    buffer = rig.hip.create("hipMalloc", MIB)
    rig.rocblas.call("rocblas_set_stream", rig.handle, rig.stream)
    assert bind(rig.handle, buffer, MIB) == bind(rig.handle, None, 0) == 0
    assert rig.arena() == (True, 0)

    rig.begin()
    assert rig.dot(SMALL)() == MEMORY_ERROR
    assert rig.faults() == {"malloc_in_capture": 1}
    assert_capture_is_ruined(rig)

    # XLA's sporadic error: an eager call brings the arena back, and a captured bind frees it.
    assert rig.dot(SMALL)() == 0
    rig.begin()
    assert bind(rig.handle, buffer, MIB) != 0
    assert rig.faults() == {"malloc_in_capture": 1, "free_in_capture": 1}
    assert_capture_is_ruined(rig)


@over_stand_in
def test_capture_hazard_later_growth_frees_the_arena_under_a_graph(rig):
    rig.rocblas.call("rocblas_set_stream", rig.handle, rig.stream)
    rig.begin()
    assert rig.dot(SMALL)() == 0
    graph = rig.end()
    rig.replay(graph)
    assert rig.dot(LARGE)() == 0
    with pytest.raises(CaptureError):
        rig.replay(graph)
    assert rig.faults() == {"free_under_graph": 1, "replay_of_freed": 1}


@over_stand_in
def test_capture_hazard_host_pointer_mode_synchronises(rig):
    dot = rig.dot(SMALL)
    rig.rocblas.call("rocblas_set_pointer_mode", rig.handle, 0)
    rig.rocblas.call("rocblas_set_stream", rig.handle, rig.stream)
    rig.begin()
    assert dot() != 0
    assert rig.faults() == {"sync_in_capture": 1}
    assert_capture_is_ruined(rig)


@over_stand_in(ROCBLAS_STREAM_ORDER_ALLOC="1", ROCBLAS_DEVICE_MEMORY_SIZE=str(4 * MIB))
def test_capture_hazard_a_fixed_stream_ordered_arena_has_no_memory(rig):
    allocations = rig.count("allocated")
    assert rig.dot(SMALL)() == 0
    assert rig.arena() == (False, 4 * MIB)
    assert rig.count("live_bytes") < MIB
    assert rig.count("allocated") == allocations


@over_stand_in
def test_capture_hazard_setting_a_stream_or_waiting_for_the_device_ruins_another_capture(rig):
    other = rig.new_stream()
    rig.begin()
    rig.rocblas.call("rocblas_set_stream", rig.handle, other)
    assert_capture_is_ruined(rig)
    rig.begin(mode=RELAXED)
    with rig.hip.relaxed():
        assert rig.hip["hipDeviceSynchronize"]() == 900
    assert_capture_is_ruined(rig)


@over_stand_in(HIP_STAND_IN_MAJOR="7")
def test_capture_hazard_hip_7_crashes_on_a_destroyed_stream(rig):
    rig.hip.call("hipStreamDestroy", stream := rig.own_stream())
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os._exit(rig.rocblas["rocblas_set_stream"](rig.handle, stream))
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
