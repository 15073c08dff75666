"""The Triton kernels of the scatter. Each element has one writer and is rounded once.

``unsorted`` serves few entries in one launch. Many get ``keys``, a sort, and ``sorted_runs``. What
is read from the source, how values combine and how a row is finished are all in ``rows``.

Loops are ``while``, since Triton 3.5's interpreter cannot run a ``range`` under NumPy 2.4.
"""
