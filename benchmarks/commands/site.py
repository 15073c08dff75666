"""Build the manual, with the results page, and the asv site inside it."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import ROOT, SITE, cli
from benchmarks.asv_bridge import publish as asv_publish
from benchmarks.commands import git
from benchmarks.report.latest import records_to_show


def build(results: Path) -> bool:
    """Whether Sphinx had nothing to complain of."""
    print("Building the site", file=sys.stderr)
    history = set(git.git("rev-list", "HEAD").split()) if git.head() else set()
    # asv can place a result only on a commit that this checkout has.
    placed = [record for record in records_to_show(results) if record.commit in history]
    commit_url = git.commit_url() if history else ""
    shutil.rmtree(SITE / "asv", ignore_errors=True)
    if placed:
        asv_publish.publish(placed, SITE / "asv", commit_url)
    sphinx = subprocess.run(
        [
            *(sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "--fresh-env"),
            *("--doctree-dir", SITE.parent / "doctrees"),
            *("--define", f"benchmark_results={results}"),
            *("--define", f"commit_url={commit_url}"),
            *(ROOT / "docs", SITE),
        ]
    )
    if sphinx.returncode == 0:
        print(f"Site: {SITE / 'results.html'} (`./nox -s serve` serves it, with the asv site)")
    return sphinx.returncode == 0


def main(arguments: argparse.Namespace) -> int:
    return int(not build(arguments.results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="docs", description=__doc__)
    cli.add_results(parser)
    cli.run(parser, main)
