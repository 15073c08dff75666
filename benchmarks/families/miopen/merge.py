"""Merging workers' find databases, against parsing the same files into dicts."""

import random
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import lanewise_miopen
from benchmarks.harness import Contestant, Measurement, Run, race

NAME = "gfx942130.HIP.3_4_0_.ufdb.txt"
WORKERS = 16
NEW_RECORDS, RETUNED_RECORDS = 200, 50


def _line(problem: int, milliseconds: float) -> str:
    return (
        f"{problem}-19-19-1x1-64-19-19-1024-0x0-1x1-1x1-0-NCHW-FP32-F="
        f"ConvHipImplicitGemmGroupFwdXdlops:{milliseconds:.6f},2909184,"
        "miopenConvolutionFwdAlgoImplicitGEMM;GemmFwd1x1_0_1:0.035032,0,"
        "miopenConvolutionFwdAlgoGEMM;ConvDirectNaiveConvFwd:5.20168,0,miopenConvolutionFwdAlgoDirect\n"
    )


def _parse(path: Path) -> dict[str, str]:
    with path.open() as file:
        return dict(line.split("=", 1) for line in file)


class _Job:
    """A store, and workers that began as its copies, then added records and re-tuned others."""

    def __init__(self, records: int) -> None:
        self.records = records
        self._folder = tempfile.TemporaryDirectory()
        root = Path(self._folder.name)
        self.base, self.store = root / "base", root / "store"
        self.workers = [root / f"worker{index}" for index in range(WORKERS)]
        chance = random.Random(0)
        seed = [_line(problem, chance.random()) for problem in range(records)]
        self._write(self.base, seed)
        merged = dict(enumerate(seed))
        for index, worker in enumerate(self.workers):
            lines = list(seed)
            for problem in chance.sample(range(records), RETUNED_RECORDS):
                lines[problem] = merged[problem] = _line(problem, 1 + chance.random())
            for problem in range(
                records + index * NEW_RECORDS, records + (index + 1) * NEW_RECORDS
            ):
                merged[problem] = _line(problem, chance.random())
                lines.append(merged[problem])
            self._write(worker, lines)
        self.expected = dict(line.split("=", 1) for line in merged.values())

    def reset(self) -> None:
        shutil.copytree(self.base, self.store, dirs_exist_ok=True)

    def merge_at_once(self) -> None:
        lanewise_miopen.merge(self.workers, self.store, self.base)

    def merge_one_by_one(self) -> None:
        for worker in self.workers:
            lanewise_miopen.merge([worker], self.store, self.base)

    def contestant(self, name: str, merge: Callable[[], None]) -> Contestant:
        def wrong_records() -> int:
            merge()
            return len(self.expected.items() ^ _parse(self.store / NAME).items())

        return Contestant(name, merge, check=wrong_records, prepare=self.reset)

    def parsing(self) -> Contestant:
        def parse_all() -> None:
            for folder in (self.base, *self.workers):
                _parse(folder / NAME)

        return Contestant("parsing each file", parse_all)

    @staticmethod
    def _write(folder: Path, lines: list[str]) -> None:
        folder.mkdir()
        (folder / NAME).write_text("".join(lines))


@cache
def _job(smoke: bool, fraction: int = 1) -> _Job:
    return _Job((2_000 if smoke else 100_000) // fraction)


def at_once(run: Run) -> Measurement:
    job = _job(run.smoke)
    ours = job.contestant("Lanewise", job.merge_at_once)
    return race(run, ours, job.parsing(), tolerance=0, seconds=0, min_rounds=2)


def one_by_one(run: Run) -> Measurement:
    job = _job(run.smoke)
    ours = job.contestant("Lanewise", job.merge_one_by_one)
    return race(run, ours, job.parsing(), tolerance=0, seconds=0, min_rounds=2)


def growth(run: Run) -> Measurement:
    large, small = _job(run.smoke), _job(run.smoke, 4)
    measurement = race(
        run,
        large.contestant("Lanewise", large.merge_at_once),
        small.contestant("a quarter of the size", small.merge_at_once),
        tolerance=0,
        seconds=0,
        min_rounds=3,
    )
    for series, job in zip(measurement.series, (large, small), strict=True):
        series.samples[:] = [seconds / job.records for seconds in series.samples]
    return measurement
