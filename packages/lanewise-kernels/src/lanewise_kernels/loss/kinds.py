"""Which loss a call computes. Importing this loads no framework."""

from enum import Enum


class Loss(str, Enum):
    """The values are the names in the table of operations."""

    NLL = "nll_loss"
    CROSS_ENTROPY = "cross_entropy"
