"""The tests' environment holds more than a fresh `./nox -s bench` has, so it cannot show a skip."""

import re

from benchmarks import ROOT


def test_bench_installs_every_library_whose_absence_skips_a_workload():
    sources = "".join(path.read_text() for path in ROOT.glob("benchmarks/families/**/*.py"))
    needed = set(re.findall(r'Skip\("(\w+) is not installed', sources))
    pins = (ROOT / "ci/requirements/base.txt").read_text().replace("-", "_")

    assert "torch_geometric" in needed
    assert needed <= set(re.findall(r"^(\w+)==", pins, re.MULTILINE))
