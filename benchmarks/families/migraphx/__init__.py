"""Tuned against default latency, and warm against cold start, in ONNX Runtime."""

from functools import partial

from benchmarks.harness import STOCK, Group, Measurement, Run, Workload, within
from benchmarks.targets import Target

_MODELS = {
    "convnet": "12 convolutions with residuals, 1 x 3 x 128 x 128",
    "encoder": "4 transformer layers, 64 tokens x 256",
    "tiny": "one 64 x 64 product",
    "minilm": "Xenova/all-MiniLM-L6-v2, 1 x 128 tokens",
}
_WHERE = " GPU rows use the MIGraphX provider. CPU rows use the CPU provider."


def _measure(function: str, model: str, run: Run) -> Measurement:
    from benchmarks.families.migraphx import race

    measurement: Measurement = getattr(race, function)(model, run)
    return measurement


def _rows(function: str, models: list[str], *targets: Target) -> list[Workload]:
    return [
        Workload(
            f"{function.replace('_', '-')}-{model}",
            partial(_measure, function, model),
            detail=_MODELS[model],
            targets=targets,
            devices=("cpu", "gpu"),
            # MiniLM has to be downloaded, and a search takes a quarter of a minute.
            full_only=model == "minilm" or function in ("tuned", "cold_to_warm"),
        )
        for model in models
    ]


_REAL = ["convnet", "encoder", "minilm"]
_QUIET = {"ORT_DISABLE_TELEMETRY": "1"}
GROUPS = [
    Group(
        "migraphx.latency",
        "ONNX Runtime: inference",
        # The 5% allows for noise: two sessions of one program are never timed alike.
        [*_rows("tuned", _REAL), *_rows("untuned", [*_REAL, "tiny"], within(1.05, of=STOCK))],
        description=(
            "The winner of `tune()`, and an untuned `session()`, against a plain "
            "`InferenceSession`. Where the default wins its search, the two are the same." + _WHERE
        ),
        environ=_QUIET,
    ),
    Group(
        "migraphx.start",
        "ONNX Runtime: start to first result",
        [*_rows("warm", [*_REAL, "tiny"], within(2, of=STOCK)), *_rows("cold_to_warm", _REAL)],
        description=(
            "`session()` with its program in the store, against a plain `InferenceSession` and "
            "its first run, and against `session()` with an empty store." + _WHERE
        ),
        environ=_QUIET,
    ),
]
