"""A language model's head fused with its loss, bound to torch.

Torch does the matrix products, a chunk of rows at a time, and the loss kernels turn each chunk of
logits ``z = x W' + b`` into its gradient ``G`` in place. Then ``dx = G W``, ``dW += G' x`` and
``db += sum(G)``. For a mean or a sum the forward does all of that, and the backward only scales.
"""
