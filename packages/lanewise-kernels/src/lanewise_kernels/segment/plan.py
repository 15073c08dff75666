"""What a profile may change about the segment kernels on a GPU."""

from dataclasses import dataclass

from lanewise_kernels.profiles import NEVER, Tunables


@dataclass(frozen=True)
class SegmentGpuTuning(Tunables):
    """The thresholds count elements of the source, in calls that ``enable()`` routes."""

    section = "segment.gpu"
    stock_below: int = 1 << 20
    beats_atomics_from: int = NEVER
