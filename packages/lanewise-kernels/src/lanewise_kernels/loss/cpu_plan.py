"""Where the CPU core pays for a loss. Importing this loads no framework."""

REUSED_FROM_BYTES = 32 << 20
"""Below this glibc keeps freed memory itself; from here on it maps every allocation afresh."""

NLL_CLASSES_COUNTED = 8


def nll_size(rows: int, classes: int, itemsize: int, needs_gradient: bool) -> int:
    """The size of an NLL call on the CPU, to compare with ``nll_stock_below``.

    NLL reads one score per row, and clears its gradient as fast as stock does, so more classes
    gain us nothing until stock starts to fault in a fresh gradient at every step.
    """
    if not needs_gradient:
        return rows * min(classes, NLL_CLASSES_COUNTED // 2)
    if rows * classes * itemsize >= REUSED_FROM_BYTES:
        return rows * classes
    return rows * min(classes, NLL_CLASSES_COUNTED)
