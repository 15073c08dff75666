"""Records with invented figures, for testing what reads them."""

from dataclasses import replace

from benchmarks.results import Environment, GroupResult, Measurement, Record, Row, Series

FACTS = {"cpu": "Test CPU", "cores": "2", "python": "3.11", "torch": "2.9.0"}


def timed(name, ours, stock=8.0, **fields):
    series = [
        Series("Lanewise", "lanewise", [ours * 0.99, ours, ours * 1.01], 1e-7),
        Series("index_put_", "stock", [stock] * 3, 0.5),
        Series("<b>JAX</b> | *x*", "peer", [stock / 2] * 3),
        Series("floor", "floor", [0.5] * 3),
    ]
    return Row(name, "cpu", "ok", Measurement("seconds", series), **fields)


def record(rows, *, machine="one", commit="a" * 40, day=1, targets=(), version=1, **facts):
    group = GroupResult("toy.costs", "Toy costs", "", version, list(targets), rows)
    when = f"2026-01-{day:02}T12:00:00+00:00"
    return Record(machine, commit, when, when, Environment(FACTS | facts, {}), [group])


def renamed(run, name, **fields):
    """The run with its one group under another name."""
    return replace(run, groups=[replace(run.groups[0], name=name, **fields)])
