"""Every thread of the CPU core flushes subnormals to zero if its caller does, and only then.

A new thread inherits its creator's mode. XLA's threads flush, and torch's do not unless asked.
"""

import json
import multiprocessing
import subprocess
import sys

import pytest
import torch

import lanewise_kernels.torch as lw

ROWS, WIDTH = 8192, 256


def shares_kept(flush):
    """The shares of the smallest float32 that outlive a sum, over enough calls to use a helper."""
    source = torch.ones(ROWS, WIDTH, dtype=torch.int32).view(torch.float32)
    index, shares = torch.arange(ROWS), set()
    torch.set_flush_denormal(flush)
    for _ in range(20):
        sums = lw.index_add_(source.clone(), 0, index, source)
        shares.add(int(sums.view(torch.int32).count_nonzero()) / sums.numel())
    torch.set_flush_denormal(False)
    return sorted(shares)


def in_turn(*modes):
    return [shares_kept(flush) for flush in modes]


def on_the_cores_own_threads(*modes):
    with multiprocessing.get_context("fork").Pool(1) as child:
        return child.apply(in_turn, modes)


def observe():
    torch.set_num_threads(2)
    seen = {
        "started flushing": on_the_cores_own_threads(True, False),
        "started keeping": on_the_cores_own_threads(False, True),
        "openmp": in_turn(False, True),
    }
    smallest = torch.ones(ROWS, WIDTH, dtype=torch.int32).view(torch.float32)
    seen["stock afterwards"] = (smallest + smallest).view(torch.int32).unique().tolist()
    return seen


@pytest.fixture(scope="module")
def seen():
    """From a process of its own, since a thread in the wrong mode would spoil other tests."""
    done = subprocess.run([sys.executable, __file__], timeout=300, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_threads_that_a_flushing_caller_started_keep_subnormals_for_the_next(seen):
    assert seen["started flushing"] == [[0], [1]]


def test_threads_that_a_keeping_caller_started_flush_for_the_next(seen):
    assert seen["started keeping"] == [[1], [0]]


def test_torchs_threads_follow_the_caller_and_get_their_own_mode_back(seen):
    assert seen["openmp"] == [[1], [0]]
    assert seen["stock afterwards"] == [2]


if __name__ == "__main__":
    print(json.dumps(observe()))
