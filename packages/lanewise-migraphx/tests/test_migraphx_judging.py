"""The accuracy check and the verdict, on numbers made for the purpose."""

import numpy as np
import pytest

from lanewise_migraphx.records import DEFAULT, EXHAUSTIVE, Candidate, Latency, Trial
from lanewise_migraphx.search import judging
from lanewise_migraphx.workers import accuracy, timing

NAN, INF = float("nan"), float("inf")


def fault(actual, expected, precision="fp32"):
    outputs = [{"first": np.ones(1), "y": np.asarray(values)} for values in (actual, expected)]
    return accuracy.compare(*outputs, accuracy.TOLERANCES[precision])[1]


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ([1.0, 2.1], [1.0, 2.0], "'y' is off by"),
        ([2.0, 1.0], [1.0, 2.0], "off by"),
        ([0.0, 0.0], [1e-9, 2e-9], "off by"),
        ([-3e38, -3e38, 1.0], [-3e38, -3e38, 2.0], "off by"),
        ([1.0, NAN], [1.0, 2.0], "1 new NaN"),
        ([1.0, INF], [1.0, 2.0], "1 new NaN or infinite"),
        ([1.0, INF], [1.0, -INF], "should be infinite"),
        ([10**9 + 1], [10**9], "match exactly"),
        ([True], [False], "match exactly"),
        ([[1.0, 2.0]], [1.0, 2.0], "[1, 2], not float64[2]"),
    ],
)
def test_wrong_outputs_are_caught(actual, expected, message):
    assert message in fault(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([1.0001, 1e-5], [1.0, 0.0]),
        ([1e6 + 10, 3.0], [1e6, 0.0]),
        ([NAN, -INF, 1.0], [NAN, -INF, 1.0]),
        ([0.0], [0.0]),
        ([], []),
    ],
)
def test_rounding_and_the_references_own_nan_pass(actual, expected):
    assert fault(actual, expected) is None


def test_the_tolerance_suits_the_precision():
    assert fault([1.02], [1.0], "fp32")
    assert not fault([1.02], [1.0], "fp16")
    assert fault([1.2], [1.0], "fp16")


def test_sequences_and_maps_are_compared_item_by_item():
    assert list(dict(accuracy.flatten("y", [{"cat": 0.5, "dog": 0.5}]))) == [
        "y[0][cat]",
        "y[0][dog]",
    ]


def passed(candidate, p50_ms=1.0):
    candidate = Candidate(candidate) if isinstance(candidate, str) else candidate
    return Trial(candidate, "ok", compile_seconds=60.0, latency=Latency(p50_ms, 0, 0, 5))


def rounds(*milliseconds, jitter=0.0, seed=0):
    """Each round has a pace of its own that all share, as on a machine that drifts."""
    random = np.random.default_rng(seed)
    pace = random.uniform(1, 2, timing.ROUNDS) if jitter else np.ones(timing.ROUNDS)
    return [[[ms / 1e3 * p * random.lognormal(0, jitter)] for p in pace] for ms in milliseconds]


PAIR = [passed(DEFAULT), passed(EXHAUSTIVE)]


def test_a_clear_gain_wins_and_says_when_it_is_repaid():
    decision = judging.decide(PAIR, rounds(8, 4, 8))
    assert decision.winner == "exhaustive"
    assert (
        "2.00x as fast as the default, and repays its compile after 15,000 runs" in decision.summary
    )


@pytest.mark.parametrize("times", [(10, 9.9, 10), (10, 11, 10), (10, 9.3, 9.2)])
def test_the_default_wins_against_a_gain_that_is_small_or_that_its_own_twin_shows(times):
    decision = judging.decide(PAIR, rounds(*times))
    assert decision.winner == "default"
    assert "The default wins" in decision.summary
    assert decision.trials[1].runs_to_repay is None


def test_noise_alone_rarely_wins_and_a_real_gain_nearly_always_does():
    def wins(ms):
        races = (rounds(10, ms, 10, jitter=0.05, seed=seed) for seed in range(100))
        return sum(judging.decide(PAIR, race).winner == "exhaustive" for race in races)

    assert wins(10) <= 1
    assert wins(8.5) >= 95


def test_the_final_has_the_default_exhaustive_and_the_two_fastest_others():
    others = [passed(name, ms) for name, ms in (("a", 3), ("b", 1), ("c", 2))]
    trials = [passed(DEFAULT, 9), *others, passed(EXHAUSTIVE, 9), Trial(Candidate("d"), "wrong")]
    names = [trial.candidate.name for trial in judging.finalists(trials)]
    assert names == ["default", "exhaustive", "b", "c"]


def test_without_a_final_the_trials_timings_prove_nothing():
    assert judging.decide([passed(DEFAULT, 9), passed("a", 1)], None).winner == "default"


def test_finalists_take_turns():
    calls = []
    race = timing.interleave([lambda: calls.append("a"), lambda: calls.append("b")], 0)
    assert [len(found) for found in race.rounds] == [timing.ROUNDS] * 2
    assert {"".join(calls[i : i + 4]) for i in range(0, len(calls), 4)} == {"aabb", "bbaa"}
