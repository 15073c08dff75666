"""`python -m ci.reference`: another name for `./nox -s reference`."""

from benchmarks.commands.reference import run

if __name__ == "__main__":
    run()
