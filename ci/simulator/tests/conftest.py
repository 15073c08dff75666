import os

from ci.simulator.library import TARGET_VARIABLE

collect_ignore = (
    [] if TARGET_VARIABLE in os.environ else ["test_planted_faults.py", "test_costs.py"]
)
