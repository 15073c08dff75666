"""The caches of Triton, Inductor and comgr, and TunableOp's results."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import miopen_kit as kit
import pytest
from miopen_kit import CLI, put, run

from lanewise_miopen.pytest_plugin.tunable_op import Results, TunableOp
from lanewise_miopen.workers.session import Session

TRITON = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(x):
    tl.store(x + tl.arange(0, 64), 2 * tl.load(x + tl.arange(0, 64)))

triton.knobs.compilation.listener = lambda cache_hit, **_: print("hit" if cache_hit else "compiled")
source = triton.compiler.ASTSource(double, {"x": "*fp32"})
kernel = triton.compile(source, target=GPUTarget("hip", "gfx942", 64))
assert kernel.asm["hsaco"] and all("/compiled-triton-" in p for p in kernel.metadata_group.values())
"""
INDUCTOR = """
import torch
from torch._inductor import config, cpp_builder

config.compile_threads, config.cpp_cache_precompile_headers, config.cpp.vec_isa_ok = 1, False, False
builds, build = [], cpp_builder.CppBuilder.build
cpp_builder.CppBuilder.build = lambda self: builds.append(self) or build(self)
assert torch.compile(lambda x: x * 2 + 1)(torch.ones(8)).sum() == 24
hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
print("compiled" if builds or not hits else "hit")
"""


def opened(store, name):
    session = Session(store, also=name)
    session.add_worker()
    (cache,) = session.caches.values()
    return session, Path(cache.folder)


@pytest.mark.parametrize(
    ("name", "module", "program"),
    [("triton", "triton", TRITON), ("inductor", "torch", INDUCTOR)],
    ids=["triton", "inductor"],
)
def test_a_second_run_on_another_node_compiles_nothing(tmp_path, store, name, module, program):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    script = put(tmp_path, program, "job.py") / "job.py"
    for node, expected in (("first", "compiled"), ("second", "hit")):
        done = run(
            *CLI, "run", "--store", store, "--also", name, "--", sys.executable, script,
            env={**os.environ, "LANEWISE_MIOPEN_SCRATCH": str(tmp_path / node)},
        )  # fmt: skip
        assert (done.returncode, done.stdout.split()) == (0, [expected]), done.stderr
        assert not list((tmp_path / node).glob("*/compiled-*"))
        shutil.rmtree(tmp_path / "tmp")
        (tmp_path / "tmp").mkdir()


@pytest.mark.parametrize(
    ("name", "variable", "default"),
    [
        ("triton", "TRITON_CACHE_DIR", ".triton/cache"),
        ("inductor", "TORCHINDUCTOR_CACHE_DIR", ".cache/lanewise/inductor"),
        ("comgr", "AMD_COMGR_CACHE_DIR", ".cache/comgr"),
    ],
)
def test_each_cache_is_kept_where_its_compiler_looks(home, monkeypatch, name, variable, default):
    for kept in (home / default, home / "named"):
        put(kept, "old", "llvmcache-1")
        session, local = opened(None, name)
        assert session.environment(session.workers[0])[variable] == str(local)
        assert (local / "llvmcache-1").read_text() == "old"
        monkeypatch.setenv(variable, str(local))
        inner, same = opened(None, name)
        put(same, "new", "a/llvmcache-2")
        inner.finish()
        assert local.exists()
        session.finish()
        assert ((kept / "a/llvmcache-2").read_text(), local.exists()) == ("new", False)
        monkeypatch.setenv(variable, str(home / "named"))


def test_only_finished_files_are_kept_and_groups_follow_their_folder(store):
    session, local = opened(store, "triton")
    whole = Path(shutil.which("sh")).read_bytes()
    for name, content in {
        "k/a.hsaco": "code",
        "k/__grp__a.json": json.dumps({"child_paths": {"a.hsaco": f"{local}/k/a.hsaco"}}),
        "k/whole.so": whole,
        "k/__grp__b.json": json.dumps({"child_paths": {"b.hsaco": f"{local}/k/b.hsaco"}}),
        "k/__grp__c.json": "{",
        "k/half.so": whole[:5000],
        "k/begun.so": bytes(5000),
        "k/empty.json": "",
        "k/tmp.pid_1_x/a.json": "half",
        "locks/a.lock": "1",
    }.items():
        put(local, content, name)
    assert session.checkpoint() == []
    kept = {path.name for path in (store / "triton").rglob("*.*")}
    assert kept == {"a.hsaco", "__grp__a.json", "whole.so"}
    group = json.loads((store / "triton/k/__grp__a.json").read_text())
    assert group == {"child_paths": {"a.hsaco": f"{store}/triton/k/a.hsaco"}}


def test_what_a_killed_job_compiled_is_saved_by_the_next_run(tmp_path, store):
    isolate = f"import lanewise_miopen as m; m.isolate({str(store)!r}, also=['comgr'])\n"
    job = "kit.put(os.environ['AMD_COMGR_CACHE_DIR'], 'x', 'llvmcache-1'); os._exit(9)"
    run(*kit.python(isolate + job))
    Session().add_worker()
    assert (store / "comgr/llvmcache-1").read_text() == "x"
    assert not list(tmp_path.glob("tmp/*/compiled-*"))


# A STAND-IN for TunableOp on a pinned worker's device 0: it reads its one file, and appends.
TUNING = """
import os, miopen_kit as kit
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    name = os.environ["PYTORCH_TUNABLEOP_FILENAME"]
    name = name.replace("%d", "0") if "%d" in name else "0.".join(name.rsplit(".", 1))
    with open(name, "a+") as file:
        file.seek(0)
        assert sorted(line.split(",")[1] for line in file) == ["PT_VERSION", "one", "zero"]
        file.write(f"Gemm,{worker},Rocblas_7,0.1\\nGemm,cut,Rocb")
    kit.put(os.environ["TRITON_CACHE_DIR"], "code", worker)
"""


@pytest.mark.parametrize("name", ["tunableop_results%d.csv", "gpu%d-results"])
def test_pinned_workers_read_and_add_to_tunable_ops_results(tmp_path, store, monkeypatch, name):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "5,7")
    monkeypatch.setenv("PYTORCH_TUNABLEOP_ENABLED", "1")
    if name.startswith("gpu"):
        monkeypatch.setenv("PYTORCH_TUNABLEOP_FILENAME", name)
    suite, header = tmp_path / "suite", "Validator,PT_VERSION,2.9.0\n"
    put(suite, header + "Gemm,zero,Default,0.1\n", name % 0)
    put(suite, header.replace("\n", "\r\n") + "Gemm,one,Default,0.1", name % 1)
    put(suite, other := "Validator,PT_VERSION,2.4.0\nGemm,other,Default,0.1\n", name % 2)
    options = ["-n2", "--miopen-pin-gpus", f"--miopen-store={store}", "--miopen-also=triton"]
    done = kit.run_pytest(suite, *options, conftest=TUNING, test_it="def test_it(): pass")
    assert "1 passed" in done.stdout, done.stdout
    for gpu in (0, 1):
        keys = {line.split(",")[1] for line in (suite / (name % gpu)).read_text().splitlines()}
        assert keys == {"PT_VERSION", "zero", "one", "gw0", "gw1"}
    assert (suite / (name % 2)).read_text() == other
    assert not list(suite.glob("*_gw*"))
    assert {path.name for path in (store / "triton").iterdir()} == {"gw0", "gw1"}


RESULTS = "Validator,PT_VERSION,2.9.0\nGemm,one,Default,0.1\n"


@pytest.mark.parametrize(
    "content",
    [
        RESULTS.encode("utf-16"),
        RESULTS.replace("\n", "\r").encode("utf-8-sig"),
        RESULTS.replace("2.9.0\n", "2.9.0,\n,,,\n").encode(),
        b'"Validator","PT_VERSION","2.9.0"\n"Gemm","one","Default",0.1\n',
    ],
)
def test_results_that_a_spreadsheet_saved_are_read_as_the_clean_file(tmp_path, content):
    (tmp_path / "saved.csv").write_bytes(content)
    Results.read(str(tmp_path / "saved.csv")).write(str(tmp_path / "clean.csv"))
    assert (tmp_path / "clean.csv").read_text() == RESULTS


def test_results_that_cannot_be_read_are_named_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_TUNABLEOP_FILENAME", str(tmp_path / "results.csv"))
    tunable_op = TunableOp(notes := [])
    own = Path(tunable_op.seed("gw0", 0)["PYTORCH_TUNABLEOP_FILENAME"].replace(".csv", "0.csv"))
    own.write_text(RESULTS)
    (theirs := tmp_path / "results0.csv").write_text(semicolons := RESULTS.replace(",", ";"))
    tunable_op.merge_back()
    assert (theirs.read_text(), own.read_text()) == (semicolons, RESULTS)
    assert str(theirs) in notes[0]
