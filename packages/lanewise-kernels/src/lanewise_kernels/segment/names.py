"""The names of the reductions. Importing this loads no framework."""

REDUCTIONS = {
    "sum": "sum",
    "add": "sum",
    "mean": "mean",
    "max": "max",
    "amax": "max",
    "min": "min",
    "amin": "min",
}
"""The kernels' name for each that torch or PyTorch Geometric uses."""
