"""Make the latest saved run the reference run, and rewrite the README's headline figures."""

import argparse

from benchmarks import ROOT, catalogue, cli, environment, storage
from benchmarks.report import headline
from benchmarks.results import BROKEN, UsageError

README = ROOT / "README.md"
_SECOND_RUN = "./nox -s bench -- --full '^loss.kernels.*/(nll|cross-entropy|cross-entropy-gpt2)$'"


def main(arguments: argparse.Namespace) -> int:
    records = storage.saved(arguments.results)
    records = [record for record in records if arguments.machine in (None, record.machine)]
    if not records:
        raise UsageError("there is no saved run: commit your changes, then run `./nox -s bench`")
    record = max(records, key=lambda record: record.measured_at)
    measured = {key for key, row in record.rows() if row.status not in BROKEN}
    devices = environment.devices(record.environment)
    expected = catalogue.declared(catalogue.load_groups(), devices, full=False)
    if missing := [key for key in expected if key not in measured]:
        raise UsageError(
            f"the latest run, of commit {record.commit[:8]}, has no result for {len(missing)} "
            f"rows, such as {missing[0]}: a reference run is a whole run"
        )
    readme = headline.with_headline(README.read_text(encoding="utf-8"), record)
    storage.write(storage.REFERENCE, record)
    storage.replace_text(README, readme)
    storage.replace_text(ROOT / headline.CHART, headline.chart(record))
    print(f"The reference run is now {record.machine} at {record.commit[:8]}.")
    print(f"Commit {storage.REFERENCE.relative_to(ROOT)}, {README.name} and {headline.CHART}.")
    if not any(key.group == "loss.kernels-huge-pages" for key in measured):
        print(
            f"It lacks huge pages and torch.compile. Add them, and run this again:\n{_SECOND_RUN}"
        )
    return 0


def run() -> None:
    parser = argparse.ArgumentParser(prog="reference", description=__doc__)
    parser.add_argument("--machine", metavar="NAME", help="take this machine's latest run")
    cli.add_results(parser)
    cli.run(parser, main)


if __name__ == "__main__":
    run()
