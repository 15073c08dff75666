"""Lanewise's kernels for PyTorch."""

# ruff: noqa: E402
from lanewise_kernels.frameworks import require

require("torch")

from lanewise_kernels.torch._backends import use_backend
from lanewise_kernels.torch._enable import disable, enable, enabled
from lanewise_kernels.torch._report import Report, report, stats
from lanewise_kernels.torch.loss.functions import CrossEntropyLoss, NLLLoss, cross_entropy, nll_loss
from lanewise_kernels.torch.scatter.functions import index_add, index_add_, index_put, index_put_

__all__ = [
    "CrossEntropyLoss",
    "NLLLoss",
    "Report",
    "cross_entropy",
    "disable",
    "enable",
    "enabled",
    "index_add",
    "index_add_",
    "index_put",
    "index_put_",
    "nll_loss",
    "report",
    "stats",
    "use_backend",
]
