"""The start and the end of a process under ``lanewise-kernels run``."""

import atexit
import json
import multiprocessing.util
import os
import sys

from lanewise_kernels.commands.run import OPERATIONS_VARIABLE, REPORT_VARIABLE
from lanewise_kernels.torch._enable import enable
from lanewise_kernels.torch._report import forget_calls, report


def start() -> None:
    """Switch on, as the environment says."""
    chosen = os.environ.get(OPERATIONS_VARIABLE)
    enable(only=None if chosen is None else chosen.split())
    if os.environ.get(REPORT_VARIABLE):
        atexit.register(_print_report)
        os.register_at_fork(after_in_child=forget_calls)
        # A process that multiprocessing forks, such as a DataLoader worker, skips atexit.
        multiprocessing.util.register_after_fork(
            _print_report, lambda print_it: multiprocessing.util.Finalize(None, print_it, (), {}, 0)
        )


def _print_report() -> None:
    seen, rank = report(), os.environ.get("RANK")
    # Launchers and data workers import torch too, and would each say that they saw nothing.
    if not seen.rows and os.environ.get(REPORT_VARIABLE, "").partition(":")[2] != str(os.getpid()):
        return
    forget_calls()
    if os.environ.get(REPORT_VARIABLE, "").startswith("json"):
        text = json.dumps({"pid": os.getpid(), "rank": rank, "rows": seen.as_dicts()})
    else:
        text = f"Lanewise in process {os.getpid()}{f' (rank {rank})' if rank else ''}:\n{seen}"
    sys.stderr.write(f"{text}\n")  # One write, so that the ranks' tables do not interleave.
    sys.stderr.flush()
