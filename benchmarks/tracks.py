"""What asv tracks for a row. It takes lower as better, so a ratio is Lanewise over its peer."""

import re
from typing import Literal

from benchmarks.results import Row, RowKey
from benchmarks.targets import FASTEST

Metric = Literal["value", "ratio"]
METRICS: tuple[Metric, ...] = ("value", "ratio")

# The variable that names the folder in which a run's job is left for the suite, and rows returned.
EXCHANGE = "LANEWISE_BENCH_EXCHANGE"
JOB_FILE = "job.json"
ROWS_FILE = "rows.jsonl"
ERRORS_FILE = "errors.log"


def name(key: RowKey, metric: Metric) -> str:
    """asv reads a hyphen as the start of a parameter's index."""
    workload = re.sub(r"\W", "_", key.workload)
    group = re.sub(r"[^\w.]", "_", key.group)
    return f"{group}.{workload}.track_{key.device}_{metric}"


def samples(row: Row, metric: Metric) -> list[float]:
    if row.measurement is None:
        return []
    return row.measurement.ours.samples if metric == "value" else row.measurement.ratios(FASTEST)
