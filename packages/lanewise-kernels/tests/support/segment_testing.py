"""What the tests of the segment kernels share."""

import torch


def skewed_index(count, size, device="cpu"):
    """Half of the entries in one segment, with empty segments at both ends and in between."""
    index = torch.randint(1, max(size - 1, 2), (count,))
    index[torch.rand(count) < 0.5] = size // 2
    return index.masked_fill(index == 2, 1).to(device)


def by_loop(messages, index, size, reduce):
    """Segment by segment, with none of torch's scatters. `amax` shares its gradient among ties."""
    function = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
    parts = [messages[index == segment] for segment in range(size)]
    return torch.stack([function(part, 0) if len(part) else part.sum(0) for part in parts])


def softmax_by_loop(src, index):
    result = torch.zeros_like(src)
    for segment in index.unique():
        terms = (src[index == segment] - src[index == segment].amax(0)).exp()
        result[index == segment] = terms / terms.sum(0)  # More accurate than torch's softmax.
    return result


def with_gradients(function, inputs, grad=None):
    """The result and the gradient of each input."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    grad = torch.ones_like(result) if grad is None else grad.to(result)
    return [result.detach(), *torch.autograd.grad(result, inputs, grad)]


def in_float64(*tensors):
    return [each.detach().cpu().double() for each in tensors]
