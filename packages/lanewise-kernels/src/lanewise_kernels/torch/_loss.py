"""Models that were pickled whole look their loss modules up under this name."""

from lanewise_kernels.torch.loss.functions import CrossEntropyLoss, NLLLoss

__all__ = ["CrossEntropyLoss", "NLLLoss"]
