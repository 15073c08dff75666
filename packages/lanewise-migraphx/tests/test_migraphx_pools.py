"""Several GPUs, which are stand-ins, and several workers, which are a real Dask cluster."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from migraphx_samples import QUICK, answer, wait_for

from lanewise_migraphx import InputError, StoreError, providers, tune
from lanewise_migraphx.providers.base import Machine
from lanewise_migraphx.providers.libraries import Device
from lanewise_migraphx.workers import cluster, jobs
from lanewise_migraphx.workers.pools import Dispatcher, LocalPool, Order
from lanewise_migraphx.workers.progress import Progress


def gpus(*devices):
    return Machine("migraphx", {}, [Device(*device.split(":")) for device in devices], [])


def gpu_provider(machine):
    return SimpleNamespace(name="migraphx", on_gpu=True, machine=machine)


def test_each_like_gpu_runs_one_trial_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5,7")
    busy, used = set(), []

    def run(job):
        device = jobs._environment(job)["HIP_VISIBLE_DEVICES"]
        assert device not in busy
        busy.add(device)
        used.append(device)
        wait_for(lambda: len(used) >= 2)  # so the first two must overlap
        busy.remove(device)
        return jobs.Outcome("ok")

    monkeypatch.setattr(jobs, "run", run)
    provider = gpu_provider(gpus("MI300X", "Radeon", "MI300X"))
    pool = LocalPool(provider, None)
    orders = [
        Order(str(i), None, tmp_path, 60, lambda outcome, _: outcome.status) for i in range(6)
    ]
    Dispatcher(pool, tmp_path, Progress(False), 60).run(orders)
    pool.close()
    assert (len(used), set(used)) == (6, {"4", "7"})
    with pytest.raises(InputError, match="like GPUs"):
        LocalPool(provider, [0, 1])


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    # With no host, Dask finds its own address by opening a socket towards a public one.
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


def test_a_search_survives_the_loss_of_a_worker(client, model, faults, tmp_path):
    setup = f"import os, sys; sys.path.insert(0, {str(faults.SITE)!r}); "
    client.run(exec, setup + f"os.environ['STAND_IN_FAULTS'] = {str(tmp_path)!r}", {})
    workers = set(client.run(os.getpid).values())
    faults.set(threads_1="hang")
    names = ["threads-1", "no-fusion"]
    with ThreadPoolExecutor(1) as thread:
        address = client.scheduler.address
        search = thread.submit(
            tune, model, "1x4", candidates=names, cluster=address, timeout=120, **QUICK
        )
        wait_for(lambda: search.done() or len(faults.compiled()) == 3)
        parents = {entry["candidate"]: entry["parent"] for entry in faults.compiles()}
        assert {parents[name] for name in names} == workers
        faults.set()
        os.kill(parents["threads-1"], signal.SIGKILL)
        report = search.result()
    assert faults.compiled() == ["threads-1"]
    assert [trial.status for trial in report.verdict().trials] == ["ok"] * 3
    assert report.verdict().complete
    assert answer(report.session()) == 2


def test_workers_must_see_the_store(client, tmp_path):
    with pytest.raises(StoreError, match="shared file system"):
        cluster.DaskPool(client, providers.get("cpu"), tmp_path / "absent", Progress(False), 60)


def pool_of(client, monkeypatch, tmp_path, workers):
    """A pool whose workers are described rather than started."""
    monkeypatch.setattr(cluster.DaskPool, "_addresses", lambda self: list(workers))
    monkeypatch.setattr(cluster.DaskPool, "_ask", lambda self, a: cluster._Worker(*workers[a]))
    return cluster.DaskPool(client, gpu_provider(None), tmp_path, Progress(False), 60)


def test_a_gpu_that_two_workers_see_is_used_once(client, monkeypatch, tmp_path):
    workers = {
        "a": ("node1", gpus("MI300X:1", "MI300X:2")),
        "b": ("node1", gpus("MI300X:2", "MI300X:3")),
        "c": ("node2", gpus("MI300X:1")),
    }
    pool = pool_of(client, monkeypatch, tmp_path, workers)
    workers["late and unlike"] = ("node3", gpus("MI250:1"))
    slots = [(slot.worker, slot.device_id, slot.neighbours) for slot in pool.slots()]
    assert slots == [("a", 0, 3), ("a", 1, 3), ("b", 1, 3), ("c", 0, 1)]
    with pytest.raises(InputError, match=r"like workers.*MI250"):
        pool_of(client, monkeypatch, tmp_path, workers)
