"""Make the real ROCm libraries available and print their versions.

Exits with 0 when they are ready, 77 when they cannot be downloaded, and 1 for anything else.
"""

import argparse
import json
import sys
from pathlib import Path

from ci import rocm

UNAVAILABLE = 77


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.rocm", description=__doc__)
    parser.add_argument("--no-download", action="store_true", help="use only what is already here")
    parser.add_argument(
        "--miopen-driver", action="store_true", help="build it, and print its command as JSON"
    )
    args = parser.parse_args()
    try:
        if args.no_download and rocm.find() is None:
            raise rocm.DownloadError("they are not here yet, and --no-download was given")
        stack = rocm.ensure()
        if args.miopen_driver:
            driver = stack.compile(Path(__file__).with_name("miopen_driver.cpp"), link=["MIOpen"])
            version = stack.versions()["MIOpen"]
            print(json.dumps({"command": stack.command([driver]), "version": version}))
            return 0
    except rocm.DownloadError as error:
        print(f"SKIPPED: no real ROCm libraries: {error}", file=sys.stderr)
        return UNAVAILABLE
    except (rocm.StackError, OSError) as error:
        print(f"ci.rocm: error: {error}", file=sys.stderr)
        return 1
    print(f"{stack.origin}, in {stack.root}")
    for version in stack.versions().values():
        print(f"  {version}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
