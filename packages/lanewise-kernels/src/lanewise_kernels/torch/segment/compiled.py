"""Inductor's graphs need no rewriting for the segment kernels.

The overrides put our operators into a graph as it is traced, and Inductor leaves the gradient of an
embedding bag to ATen, where they see it.
"""

from typing import Any

from torch.fx import Graph

from lanewise_kernels.torch.segment.overrides import tuning_on

__all__ = ["DECOMPOSITIONS", "rewrite", "tuning_on"]

DECOMPOSITIONS: dict[Any, Any] = {}


def rewrite(graph: Graph) -> None:
    """Nothing is left to replace."""
