"""Where releases and routes of rocBLAS and HIP differ, each as its source has it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from capture_rig import DEFAULT_ARENA, LARGE, LARGE_NEED, SMALL, over_stand_in

from lanewise_kernels.capture import CaptureError, Workspace

over_hip_7 = over_stand_in(HIP_STAND_IN_MAJOR="7")


@pytest.mark.parametrize("policy", ["reserve", "off"])
@over_stand_in
def test_capture_runs_a_gemm_that_ignores_the_size_query_once(rig, policy):
    with Workspace(rig.handle, policy) as workspace:
        for name in ("rocblas_gemm_ex", "hipblasGemmStridedBatchedEx", None):
            gemm, ran = rig.unheeding_gemm(name)
            assert workspace.measure(gemm) == 0
            workspace.reserve(gemm, stream=rig.stream)
            assert ran == []
            workspace.run(gemm, stream=rig.stream)
            assert ran == [rig.stream]
            with workspace.capture(rig.stream) as graph:
                workspace.run(gemm, stream=rig.stream)
            with graph:
                graph.replay()
            assert ran == [rig.stream] * 2
    assert rig.faults() == {}


@over_stand_in
def test_capture_sizes_a_function_of_several_calls_that_reports_no_status(rig):
    (gemm, ran), dot, statuses = rig.unheeding_gemm(), rig.dot(LARGE), []

    def step():
        gemm()
        statuses.append(dot())

    with Workspace(rig.handle) as workspace:
        workspace.run(step, stream=rig.stream)
        assert workspace.size(rig.stream) >= LARGE_NEED
    assert (ran, statuses[-1], rig.faults()) == ([rig.stream], 0, {})


@over_stand_in
def test_capture_runs_a_function_that_cannot_be_measured_and_warns_of_one_that_escapes(rig):
    gemm, ran = rig.unheeding_gemm()

    def fetches_alpha():
        stream = rig.rocblas.get("rocblas_get_stream", rig.handle)
        return 6 if rig.hip["hipStreamSynchronize"](stream) else gemm()

    def sets_the_stream():
        rig.rocblas.call("rocblas_set_stream", rig.handle, rig.stream)

    with Workspace(rig.handle) as workspace:
        workspace.run(fetches_alpha, stream=rig.stream)
        assert ran == [rig.stream]
        with pytest.warns(RuntimeWarning, match="sets_the_stream sets .* needs="):
            workspace.run(sets_the_stream, stream=rig.stream)


@over_stand_in
def test_capture_unbinds_on_close_where_resizing_does_nothing(rig):
    rig.rocblas._functions["rocblas_set_device_memory_size"] = lambda *_: 0  # as on ROCm 7.1.0
    with Workspace(rig.handle) as workspace:
        workspace.run(rig.dot(SMALL), stream=rig.stream)
    assert rig.arena() == (True, pytest.approx(DEFAULT_ARENA, abs=64))
    rig.rocblas.call("rocblas_set_stream", rig.handle, rig.stream)
    rig.begin()
    assert rig.dot(SMALL)() == 0
    rig.replay(rig.end())


@over_stand_in
def test_capture_unseen_survives_all_that_a_workspace_does(rig):
    """A global-mode capture, as ``torch.cuda.graph`` makes, on a stream that nobody has named."""
    unseen, other, freed = rig.new_stream(), rig.new_stream(), []

    def work():
        pool = {"allocate": lambda size: rig.hip.create("hipMalloc", size), "free": freed.append}
        with Workspace(rig.handle, **pool) as workspace:
            workspace.run(rig.dot(SMALL), stream=rig.stream)
            workspace.run(lambda: rig.dot(LARGE)(), stream=rig.stream)
            workspace.run(rig.dot(SMALL), stream=other)
            workspace.release(other)
        with Workspace(rig.handle, "off") as workspace:
            workspace.run(rig.dot(SMALL), stream=other)

    rig.begin(unseen)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
    rig.end(unseen)
    assert len(freed) == 3


def destroy_streams_in_use(rig):
    first, second = rig.own_stream(), rig.own_stream()
    rig.rocblas.call("rocblas_set_stream", rig.handle, first)
    with Workspace(rig.handle) as workspace:
        workspace.run(rig.dot(SMALL), stream=second)
        workspace.run(rig.dot(SMALL), stream=rig.stream)
        for stream in (first, second):
            rig.hip.call("hipStreamDestroy", stream)
        workspace.run(rig.dot(LARGE), stream=rig.stream)
    assert rig.rocblas.get("rocblas_get_stream", rig.handle) == 0


@over_stand_in
def test_capture_outlives_destroyed_streams_on_hip_6(rig):
    destroy_streams_in_use(rig)


@over_hip_7
def test_capture_outlives_destroyed_streams_on_hip_7_0(rig):
    del rig.hip._functions["hipStreamGetId"]
    with pytest.warns(RuntimeWarning, match="left on the null stream"):
        destroy_streams_in_use(rig)
    with Workspace(rig.handle) as workspace:
        rig.begin()
        with pytest.raises(CaptureError, match="reserve before capturing"):
            workspace.run(rig.dot(SMALL), stream=rig.stream)
        rig.end()


@over_hip_7
def test_capture_outlives_and_names_destroyed_streams_on_hip_7_1(rig):
    destroy_streams_in_use(rig)
    with Workspace(rig.handle) as workspace:
        with workspace.capture(stream := rig.own_stream()) as graph:
            workspace.run(rig.dot(SMALL), stream=stream)
        rig.hip.call("hipStreamDestroy", stream)
        graph.replay(rig.stream)
        for use in (graph.replay, lambda: workspace.run(rig.dot(SMALL), stream=stream)):
            with pytest.raises(CaptureError, match="it is destroyed"):
                use()
        with pytest.raises(CaptureError, match=r"call release\(stream\) before"):
            workspace.run(rig.dot(SMALL), stream=rig.stream)
