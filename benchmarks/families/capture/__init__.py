"""rocBLAS steps, eager against replayed from a HIP graph. Only an AMD GPU can measure these."""

from functools import partial

from benchmarks.harness import Group, Measurement, Run, Skip, Workload

STEPS = {
    "gemms": "32 float32 GEMMs of 32 x 1024 by 1024 x 1024",
    "dots": "32 batches of 64 dot products of 16,384 floats",
}


def _measure(step: str, policy: str, run: Run) -> Measurement:
    if run.device != "gpu":
        raise Skip("not measured: graph capture runs only on an AMD GPU")
    from benchmarks.families.capture import race

    with race.open_session() as session:
        return race.measure(session, step, policy, run)


GROUPS = [
    Group(
        "capture.rocblas",
        "rocBLAS under graph capture",
        [
            Workload(
                f"{step}-{policy}",
                partial(_measure, step, policy),
                detail=f"{detail}; policy {policy}",
                devices=("cpu", "gpu"),
            )
            for step, detail in STEPS.items()
            for policy in ("reserve", "off")
        ],
        description="A step of small rocBLAS calls replayed from a graph, against the same calls "
        "made one by one, under each workspace policy. Times are wall clock until the stream is "
        "idle, since launch cost is what a graph saves.",
    )
]
