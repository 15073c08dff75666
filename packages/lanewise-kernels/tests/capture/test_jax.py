"""``configure_jax``, including what the real XLA makes of the flags."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lanewise_kernels.capture import CaptureError, configure_jax, jax_setup

ARENA = "ROCBLAS_DEVICE_MEMORY_SIZE"
FLAG = "--xla_gpu_enable_command_buffer"


@pytest.fixture
def environ(monkeypatch):
    """An empty environment, in a process where JAX has not started."""
    monkeypatch.setattr(jax_setup, "_backend_started", lambda: False)
    monkeypatch.setattr(jax_setup, "os", SimpleNamespace(environ={}))
    return jax_setup.os.environ


def test_capture_fixes_the_arena_and_leaves_the_flags_alone(environ):
    environ["XLA_FLAGS"] = "--xla_dump_to='a b'"
    assert configure_jax() == {ARENA: "268435456"}
    assert configure_jax(1 << 30) == {ARENA: "1073741824"}
    assert configure_jax() == {}
    assert environ == {"XLA_FLAGS": "--xla_dump_to='a b'", ARENA: "1073741824"}


def test_capture_fallback_appends_one_flag_once(environ, tmp_path):
    assert configure_jax(capture_blas=False) == {"XLA_FLAGS": f"{FLAG}=-CUBLAS"}
    assert configure_jax(capture_blas=False) == {}
    (tmp_path / "flags").write_bytes(b"\xef\xbb\xbf--xla_a=1\r\n--xla_b=2\r\n")
    environ["XLA_FLAGS"] = str(tmp_path / "flags")
    configure_jax(capture_blas=False)
    assert environ == {"XLA_FLAGS": f"--xla_a=1\n--xla_b=2 {FLAG}=-CUBLAS"}


def test_capture_says_when_the_user_has_command_buffers_off(environ):
    environ["XLA_FLAGS"] = f"{FLAG}=''"
    with pytest.warns(UserWarning, match="turns all command buffers off"):
        configure_jax()
    assert environ["XLA_FLAGS"] == f"{FLAG}=''"


@pytest.mark.parametrize(
    ("given", "arguments", "error", "message"),
    [
        ({}, {"arena_size": 0}, ValueError, "arena_size must be between"),
        ({}, {"arena_size": "1G"}, TypeError, "whole number of bytes"),
        ({}, {"arena_size": 1, "capture_blas": False}, ValueError, "no use"),
        ({ARENA: "256M"}, {}, CaptureError, "256M is not a plain number"),
        ({"ROCBLAS_STREAM_ORDER_ALLOC": "1"}, {}, CaptureError, "unset it"),
        ({"XLA_FLAGS": "xla_typo"}, {"capture_blas": False}, CaptureError, "neither flags nor"),
    ],
)
def test_capture_refusals_change_nothing(environ, given, arguments, error, message):
    environ.update(given)
    with pytest.raises(error, match=message):
        configure_jax(**arguments)
    assert environ == given


def run_jax(program, **environ):
    pytest.importorskip("jax")
    program = f"import jax\nfrom lanewise_kernels.capture import configure_jax\n{program}"
    environ = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **environ}
    environ.pop(ARENA, None)
    return subprocess.run(
        [sys.executable, "-c", program], env=environ, capture_output=True, text=True
    )


def test_capture_fallback_takes_only_blas_out_of_the_real_xla_and_is_then_too_late(tmp_path):
    program = """
configure_jax(capture_blas=False)
jax.jit(lambda x: x + 1)(1)
print(configure_jax(capture_blas=False))
configure_jax()
"""
    done = run_jax(program, XLA_FLAGS=f"{FLAG}=FUSION,CUBLAS,CUBLASLT --xla_dump_to={tmp_path}")
    assert done.stdout == "{}\n"
    assert "CaptureError: too late" in done.stderr
    options = next(tmp_path.glob("*.debug_options")).read_text()
    assert set(re.findall(r"enable_command_buffer: (\w+)", options)) == {"FUSION", "CUBLASLT"}


@pytest.mark.not_simulated(reason="it has no rocBLAS")
@pytest.mark.gpu
@pytest.mark.parametrize("capture_blas", [True, False])
def test_capture_configuration_gives_right_products_on_a_gpu(capture_blas):
    program = f"""
configure_jax(capture_blas={capture_blas})
if jax.default_backend() != "gpu":
    raise SystemExit(77)
chain = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: y @ x / 256, x, unroll=True))
for value in (1, 2, 1, 2):
    assert (chain(jax.numpy.full((256, 256), float(value))) == value**9).all()
"""
    done = run_jax(program)
    if done.returncode == 77:
        pytest.skip("this JAX has no GPU backend")
    assert done.returncode == 0, done.stderr
