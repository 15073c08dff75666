"""``python -m ci.simulator.run_script SCRIPT ARGUMENT...``, with the simulator attached."""

import runpy
import sys
from pathlib import Path

from ci.simulator.triton_driver import attach

if __name__ == "__main__":
    attach()
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).absolute().parent))  # As Python does for a script.
    runpy.run_path(sys.argv[0], run_name="__main__")
