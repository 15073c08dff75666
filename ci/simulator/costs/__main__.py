"""``./nox -s simulate -- --run ci/simulator/costs/__main__.py MODULE`` prints JSON."""

import importlib
import json
import sys

if __name__ == "__main__":
    print(json.dumps(importlib.import_module(f"ci.simulator.costs.{sys.argv[1]}").measure()))
