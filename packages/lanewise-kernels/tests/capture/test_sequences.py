"""Seeded random use from several threads, streams and handles never disturbs a capture."""

import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from capture_rig import Rig, over_stand_in

from lanewise_kernels.capture import CaptureError, Workspace

STEPS = 60
REFUSALS = ("close that graph first", "closing would allocate", "reserve before capturing")


class User:
    """One thread's streams and graphs. It shares one workspace, and opens and closes another."""

    def __init__(self, seed, shared_rig, shared, own_rig, policy):
        self.random, self.policy = random.Random(seed), policy
        self.own_rig = own_rig
        self.pairs = [
            (shared_rig, shared),
            (own_rig, Workspace(own_rig.handle, policy, min_size=0)),
        ]
        self.streams = [own_rig.stream, own_rig.new_stream()]
        self.graphs, self.batches, self.done = [], 8, Counter()

    def play(self):
        actions = [self.reserve, self.grow, self.run, self.capture, self.capture, self.replay]
        actions += [self.replay, self.close_graph, self.drop_graph, self.release, self.reopen]
        for _ in range(STEPS):
            self.attempt(self.random.choice(actions))
            time.sleep(self.random.choice([0, 0, 1e-4]))
        return self.done

    def attempt(self, action, *where):
        rig, workspace = self.random.choice(self.pairs)
        try:
            action(rig, workspace, *(where or [self.random.choice(self.streams)]))
        except CaptureError as error:
            if not any(refusal in str(error) for refusal in REFUSALS):
                raise
            self.done["refused"] += 1
        else:
            self.done[action.__name__] += 1

    def reserve(self, rig, workspace, stream):
        workspace.reserve(rig.dot(self.batches), stream=stream)

    def grow(self, rig, workspace, stream):
        self.batches = min(4 * self.batches, 16384) + self.random.randrange(64)
        self.reserve(rig, workspace, stream)

    def run(self, rig, workspace, stream):
        workspace.run(rig.dot(self.random.randint(1, self.batches)), stream=stream)

    def capture(self, rig, workspace, stream):
        with workspace.capture(stream) as graph:
            for _ in range(self.random.randint(1, 4)):
                self.attempt(self.run, stream)
                meddling = [self.grow, self.close_graph, self.drop_graph, self.run, self.release]
                self.attempt(self.random.choice([*meddling, self.reopen]))
        self.graphs.append(graph)

    def replay(self, rig, workspace, stream):
        for graph in self.graphs:
            graph.replay(stream)

    def close_graph(self, rig, workspace, stream):
        if self.graphs:
            self.graphs.pop(self.random.randrange(len(self.graphs))).close()

    def drop_graph(self, rig, workspace, stream):
        del self.graphs[:1]

    def release(self, rig, workspace, stream):
        workspace.release(stream)

    def reopen(self, rig, workspace, stream):
        self.pairs[1][1].close()
        self.pairs[1] = self.own_rig, Workspace(self.own_rig.handle, self.policy, min_size=0)


@pytest.mark.parametrize("policy", ["reserve", "off"])
@over_stand_in
def test_capture_sequences_never_allocate_free_or_synchronise_inside_a_capture(rig, policy):
    sys.setswitchinterval(1e-5)
    done, before = Counter(), rig.count("live_bytes")
    for seed in range(24):
        threads = (1, 2, 4)[seed % 3]  # With one thread, a seed is a whole reproduction.
        rigs = [Rig(rig.runtime) for _ in range(threads + 1)]
        shared = Workspace(rigs[0].handle, policy, min_size=0)
        users = [User(f"{seed}.{n}", rigs[0], shared, r, policy) for n, r in enumerate(rigs[1:])]
        with ThreadPoolExecutor(threads) as pool:
            done += sum(pool.map(User.play, users), Counter())
        for workspace in (shared, *(user.pairs[1][1] for user in users)):
            workspace.close()
        for graph in (graph for user in users for graph in user.graphs):
            with graph:
                graph.replay()
        for each in rigs:
            each.close()
        assert rig.faults() == {}, (seed, rig.faults())
        assert rig.count("live_bytes") == before, f"seed {seed} leaked"
    # Refusing everything would be safe too.
    for action in ("reserve", "grow", "run", "capture", "replay", "reopen", "refused"):
        assert done[action] >= 50, done
    assert rig.count("replay") >= 200


@over_stand_in
def test_the_arena_outlives_a_graph_that_is_closed_but_not_yet_destroyed(rig):
    with Workspace(rig.handle, "off", min_size=0) as workspace:
        workspace.reserve(rig.dot(64), stream=rig.stream)
        with workspace.capture(rig.stream) as graph:
            workspace.run(rig.dot(64), stream=rig.stream)

        def close_from_another_thread(size):
            # What `close` does under the lock. It destroys the graph only afterwards.
            graph._dispose()
            return size

        workspace._sizer.wanted = lambda call: close_from_another_thread(2 * before)
        before = workspace.size(rig.stream)
        assert workspace.reserve(rig.dot(64), stream=rig.stream) >= 2 * before
    assert rig.faults() == {}
