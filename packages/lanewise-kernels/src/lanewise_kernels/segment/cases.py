"""The launches that ``inspect`` compiles for the segment kernels."""

from lanewise_kernels.gpu.cases import LaunchCase


def benchmark_cases() -> list[LaunchCase]:
    return []


def small_cases() -> list[LaunchCase]:
    return []
