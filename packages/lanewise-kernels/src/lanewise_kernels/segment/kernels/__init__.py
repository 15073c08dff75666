"""The Triton kernels of the segment family. A block is ``[groups, lanes, vector]``."""
