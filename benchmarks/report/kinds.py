"""What a row measures, which decides whether its ratio may be shown as a speed-up."""

from benchmarks.results import GroupResult, Row

SIMULATED = "simulated."


def is_simulated(group: GroupResult) -> bool:
    """Its rows are counts and host times on a simulator, and never a GPU's time."""
    return group.name.startswith(SIMULATED)


def is_timed(row: Row) -> bool:
    return row.measurement is not None and row.measurement.unit == "seconds"


def is_overhead(row: Row) -> bool:
    """A time that sets out only to stay near another program's, and not to beat it."""
    kinds = {target.kind for target in row.targets if target.rival != "floor"}
    return is_timed(row) and kinds == {"within"}


def is_step(row: Row) -> bool:
    """A model's whole training step, as against a single operator."""
    return row.workload.startswith("step-")


def is_tiny(row: Row) -> bool:
    return "tiny" in row.workload.split("-")
