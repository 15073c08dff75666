"""Faults that the simulator must report. Triton's interpreter passes the first four."""

import pytest
import torch
import triton
import triton.language as tl

from ci.simulator.library import Schedule, configured, counting, take_first_race
from ci.simulator.triton_driver import executed_launches

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


def message_of(launch):
    # Some Tritons return from a failed launch with the error set, which Python then wraps.
    with pytest.raises((RuntimeError, SystemError)) as caught:
        launch()
    return str(caught.value.__cause__ or caught.value)


@triton.jit
def reverse_through_memory(scratch, out, BARRIER: tl.constexpr):
    position = tl.arange(0, 256)
    tl.store(scratch + position, position)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + position, tl.load(scratch + 255 - position))


@pytest.mark.parametrize("schedule", [Schedule.FORWARDS, Schedule.BACKWARDS])
@pytest.mark.parametrize("barrier", [False, True])
def test_a_missing_barrier(barrier, schedule):
    scratch, out = torch.zeros(2, 256, dtype=torch.int32)
    with configured(schedule=schedule):
        reverse_through_memory[(1,)](scratch, out, barrier)
    assert (out.tolist() == list(range(255, -1, -1))) == barrier
    assert ("reverse_through_memory: a write races" in take_first_race()) != barrier


@triton.jit
def rotate(source, out, shift):
    position = tl.arange(0, 1024)
    promised = tl.max_contiguous(tl.multiple_of((position + shift) % 1024, 4), 4)
    tl.store(out + position, tl.load(source + promised))


@pytest.mark.parametrize(("shift", "right"), [(4, True), (3, False)])
def test_a_false_promise_of_alignment(shift, right):
    source, out = torch.arange(1040.0), torch.zeros(1024)
    rotate[(1,)](source, out, shift)
    assert torch.equal(out, source[:1024].roll(-shift)) == right


@triton.jit
def copy(source, out, read_at, write_at, step, STRIDE: tl.constexpr = 1):
    position = tl.program_id(0) * step + tl.arange(0, 256)
    tl.store(out + position + write_at, tl.load(source + position * STRIDE + read_at))


def test_workgroups_that_write_one_address():
    copy[(2,)](torch.zeros(512), torch.zeros(512), 0, 0, 255)
    assert "copy: a write races with another wave's write" in take_first_race()


@pytest.mark.parametrize(("read_at", "write_at", "kind"), [(1, 0, "load"), (0, 1, "store")])
def test_an_access_past_the_end(read_at, write_at, kind):
    tensors = torch.zeros(256), torch.zeros(256)
    message = message_of(lambda: copy[(1,)](*tensors, read_at, write_at, 0))
    assert f"copy: a {kind} of 4 bytes is out of bounds: offset 1024 in a buffer of 1024" in message


@triton.jit
def increment(values, BLOCK: tl.constexpr):
    position = values + tl.arange(0, BLOCK)
    tl.store(position, tl.load(position) + 1)


@pytest.mark.parametrize(("block", "reported"), [(16, True), (256, False)])
def test_a_block_smaller_than_its_workgroup_is_reported_though_right(block, reported):
    """Every wave loads a copy of the block, and only the first stores it."""
    values = torch.zeros(block)
    increment[(1,)](values, block)
    assert values.tolist() == [1] * block
    assert bool(take_first_race()) == reported


@triton.jit
def from_assembly(out, CODE: tl.constexpr):
    position = tl.arange(0, 256)
    value = tl.inline_asm_elementwise(CODE, "=v,v", [position], tl.int32, is_pure=False, pack=1)
    tl.store(out + position, value)


def test_an_instruction_that_is_not_modelled():
    out = torch.zeros(256, dtype=torch.int32)
    message = message_of(lambda: from_assembly[(1,)](out, "v_sin_f32 $0, $1"))
    assert "unimplemented v_sin_f32" in message


def test_a_register_that_was_never_written_holds_garbage():
    outs = [torch.zeros(256, dtype=torch.int32) for _ in range(2)]
    for seed, out in enumerate(outs, 1):
        with configured(seed=seed):
            from_assembly[(1,)](out, "v_mov_b32 $0, v7")
    assert not torch.equal(*outs)


@triton.jit
def exponentiate(values):
    position = values + tl.arange(0, 256)
    tl.store(position, tl.exp2(tl.load(position)))


def test_transcendentals_can_err_by_one_unit_either_way():
    results = [torch.full((256,), 0.3) for _ in range(3)]
    for error, values in enumerate(results):
        with configured(ulp_error=error):
            exponentiate[(1,)](values)
    assert [
        int(values.view(torch.int32)[0] - results[0].view(torch.int32)[0]) for values in results
    ] == [0, 1, -1]


@pytest.mark.parametrize("stride", [1, 8])
def test_traffic_is_counted_in_bytes_and_in_cache_lines(stride):
    with configured(count_lines=True), counting() as total, executed_launches() as launches:
        copy[(16,)](torch.zeros(4096 * stride), torch.zeros(4096), 0, 0, 256, stride)
    assert [(launch.kernel, launch.counts) for launch in launches] == [("copy", total)]
    assert (total.launches, total.workgroups, total.bytes_stored) == (1, 16, 16_384)
    # Where the target cannot preload them, each wave also loads its arguments.
    assert 16_384 <= total.bytes_loaded <= 16_384 + 64 * 64
    assert total.line_bytes == 16_384 * (stride + 1)


def test_without_execution_a_launch_is_only_counted():
    out = torch.zeros(256)
    with configured(execute=False), counting() as total:
        copy[(1,)](torch.ones(256), out, 0, 0, 0)
    assert (total.launches, total.instructions, out.count_nonzero()) == (1, 0, 0)
