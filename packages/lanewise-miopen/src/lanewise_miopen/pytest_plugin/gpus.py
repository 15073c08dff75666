"""Narrowing the GPUs that a process inherited to one of them."""

import os
from collections.abc import Mapping
from pathlib import Path

TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
RENDER_NODES = Path("/dev/dri")

_ROCR = "ROCR_VISIBLE_DEVICES"
_HIP_NAMES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # HIP reads the first that is set


def pinnings(inherited: Mapping[str, str]) -> list[dict[str, str]]:
    """For each visible GPU, the variables that leave only that one.

    ROCr's list picks from all the GPUs, and HIP's from what ROCr left. Setting either to a plain
    worker number could therefore reach a GPU that the scheduler gave to somebody else.
    """
    hip_names = [name for name in _HIP_NAMES if name in inherited]
    chosen = _tokens(inherited[hip_names[0]]) if hip_names else None
    if _ROCR in inherited:
        devices = _tokens(inherited[_ROCR])
        if chosen is not None:
            devices = _select(devices, chosen)
    elif chosen is not None:
        return [dict.fromkeys((_HIP_NAMES[0], *hip_names), token) for token in chosen]
    else:
        devices = [str(index) for index in range(_count_gpus())]
    first = dict.fromkeys((_HIP_NAMES[0], *hip_names), "0")
    return [{_ROCR: device, **first} for device in devices]


def _tokens(text: str) -> list[str]:
    """As in the runtimes, a list ends at its first invalid entry, so ``-1`` hides everything."""
    tokens = []
    for token in map(str.strip, text.split(",")):
        if not (token.isdecimal() or token.startswith("GPU-")):
            break
        tokens.append(token)
    return list(dict.fromkeys(tokens))


def _select(devices: list[str], chosen: list[str]) -> list[str]:
    selected = []
    for token in chosen:
        if not devices or (token.isdecimal() and int(token) >= len(devices)):
            break
        selected.append(devices[int(token)] if token.isdecimal() else token)
    return selected


def _count_gpus() -> int:
    """A container sees the whole topology, but can open only its own GPUs."""
    gpus = 0
    for node in TOPOLOGY.glob("*/properties"):
        try:
            fields = dict(line.split(maxsplit=1) for line in node.read_text().splitlines())
            if int(fields["simd_count"]):
                os.close(os.open(RENDER_NODES / f"renderD{fields['drm_render_minor']}", os.O_RDWR))
                gpus += 1
        except (OSError, KeyError, ValueError):
            continue
    return gpus
