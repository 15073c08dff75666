"""What each package is for, as a check of an installed copy: `python main_jobs.py JOB`.

This file runs alone, in an empty folder, with only the frameworks that JOBS names for the job.
"""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

# Stock bfloat16 accumulation stalls at 256, so this sum shows that our kernel ran.
ONES = 8192


def command(name: str, *arguments: str) -> str:
    program = Path(sys.executable).with_name(name)
    return subprocess.check_output([program, *arguments], text=True)


def scatter_and_loss_in_torch() -> None:
    import torch

    import lanewise_kernels.torch as lw

    total = torch.zeros(4, dtype=torch.bfloat16)
    ones = torch.ones(ONES, dtype=torch.bfloat16)
    logits, target = torch.randn(ONES, 10), torch.arange(ONES) % 10
    with lw.use_backend("cpu"):
        lw.index_put_(total, (torch.full((ONES,), 2),), ones, accumulate=True)
        loss = lw.cross_entropy(logits, target)
        gradient = torch.func.grad(lw.cross_entropy)(logits, target)
    assert total.tolist() == [0, 0, ONES, 0], total
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, target))
    expected = torch.func.grad(torch.nn.functional.cross_entropy)(logits, target)
    torch.testing.assert_close(gradient, expected)
    assert sum(counts["cpu"] > 0 for counts in lw.stats().values()) >= 2, lw.stats()


def fuse_a_head() -> None:
    import torch

    import lanewise_kernels.torch as lw

    head, hidden, target = torch.nn.Linear(8, 100), torch.randn(16, 8), torch.arange(16)
    plain = head(hidden)
    lw.fuse(head, head=head)
    with lw.use_backend("cpu"):
        logits = head(hidden)
        loss = torch.nn.functional.cross_entropy(logits, target)
    assert lw.stats()["linear_cross_entropy"] == {"cpu": 1, "triton": 0, "stock": 0}, lw.stats()
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(plain, target))
    torch.testing.assert_close(logits.exp(), plain.exp())


def scatter_in_jax() -> None:
    import lanewise_kernels.jax as lwj

    warnings.simplefilter("error", lwj.FallbackWarning)
    _sum_and_differentiate_in_jax()


def _sum_and_differentiate_in_jax() -> None:
    import jax
    import jax.numpy as jnp

    import lanewise_kernels.jax as lwj

    arguments = jnp.zeros(4, jnp.bfloat16), jnp.full(ONES, 2), jnp.ones(ONES, jnp.bfloat16)
    total = jax.jit(lwj.index_add)(*arguments)
    assert total.tolist() == [0, 0, ONES, 0], total
    rows, target = jnp.ones(2, int), jnp.zeros(2, int)
    gradient = jax.grad(lambda x: lwj.cross_entropy(lwj.take(x, rows), target))(jnp.ones((2, 4)))
    assert jnp.allclose(gradient, jnp.array([[0] * 4, [-0.75, 0.25, 0.25, 0.25]])), gradient


def _doctor_on_the_core() -> dict[str, str]:
    program = Path(sys.executable).with_name("lanewise-kernels")
    # Its exit status is about the machine's GPU settings.
    done = subprocess.run([program, "doctor", "--json"], stdout=subprocess.PIPE, check=False)
    report = json.loads(done.stdout)
    assert not report["error"], report
    return dict(report["cpu_core"])


def report_the_core() -> None:
    assert _doctor_on_the_core()["instructions"]
    version = importlib.metadata.version("lanewise-kernels")
    assert command("lanewise-kernels", "--version").split() == ["lanewise-kernels", version]


def install_without_a_compiler() -> None:
    """Not among JOBS, since it is for a build that found none."""
    assert "no working C++ compiler" in _doctor_on_the_core()["why_missing"]
    if importlib.util.find_spec("jax"):
        with warnings.catch_warnings(record=True) as caught:
            _sum_and_differentiate_in_jax()
        assert any("no working C++ compiler" in str(warning.message) for warning in caught)
    if importlib.util.find_spec("torch"):
        import torch

        import lanewise_kernels.torch as lw

        with lw.enabled():
            index = torch.zeros(ONES, dtype=torch.int64)
            total = torch.zeros(1, 64).index_add_(0, index, torch.ones(ONES, 64))
        assert (total == ONES).all(), total
        assert lw.stats()["index_add"] == {"cpu": 0, "triton": 0, "stock": 1}, lw.stats()


def keep_what_a_worker_learned() -> None:
    name = "gfx942130.HIP.3_4_0_.ufdb.txt"
    record = (
        "3-8-8-3x3-4-6-6-1-0x0-1x1-1x1-0-NCHW-FP32-F=GemmFwdRest:0.5,0,miopenConvolutionFwdAlgoGEMM"
    )
    worker = 'test "$MIOPEN_USER_DB_PATH" != "$PWD/store" && echo "$1" > "$MIOPEN_USER_DB_PATH/$0"'
    command("lanewise-miopen", "run", "--store", "store", "--", "sh", "-c", worker, name, record)
    assert Path("store", name).read_text().split() == [record]


def tune_a_model() -> None:
    import numpy as np
    import onnx.parser

    import lanewise_migraphx

    text = """<ir_version: 8, opset_import: ["" : 17]>
        square (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    options = ("--provider", "cpu", "--store", "store", "--json")
    brief = ("--candidates", "threads-1", "--measure", "0.1s")
    assert json.loads(command("lanewise-migraphx", "tune", "model.onnx", *options, *brief))
    session = lanewise_migraphx.session("model.onnx", provider="cpu", store="store")
    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x @ x)


JOBS: dict[str, list[tuple[Callable[[], None], list[str]]]] = {
    "lanewise-kernels": [
        (report_the_core, []),
        (scatter_and_loss_in_torch, ["torch"]),
        (fuse_a_head, ["torch"]),
        (scatter_in_jax, ["jax"]),
    ],
    "lanewise-miopen": [(keep_what_a_worker_learned, [])],
    "lanewise-migraphx": [(tune_a_model, ["onnxruntime"])],
}

if __name__ == "__main__":
    globals()[sys.argv[1]]()
