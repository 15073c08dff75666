"""``check`` and ``tune``: the kernels, through the torch binding, on the device that is present.

What they run for a family of kernels is in that family's ``trials`` module.
"""
