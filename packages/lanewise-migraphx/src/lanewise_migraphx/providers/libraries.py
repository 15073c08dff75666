"""The ROCm libraries behind a provider, and the GPUs that they see.

A provider's own library cannot be loaded outside ONNX Runtime, so this reads what it needs
from its ELF header and loads that, searching as the dynamic loader would.
"""

import ctypes
import mmap
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from lanewise_migraphx.errors import ProviderError

_ROCM = re.compile(r"lib(amdhip|hip|migraphx|MIOpen|roc|rccl)")
_SHAPES_PROGRAMS = re.compile(r"lib(amdhip|hipblas|migraphx|MIOpen|rocblas)")
_SHT_DYNAMIC, _DT_NEEDED, _DT_RPATH, _DT_RUNPATH = 6, 1, 15, 29
_RTLD_DI_LINKMAP = 2


@dataclass(frozen=True)
class Library:
    name: str
    path: Path | None
    error: str | None = None


@dataclass(frozen=True)
class Device:
    kind: str
    """Equal for devices that can share programs and timings."""
    serial: str = ""


def dependencies(library: Path) -> tuple[list[str], list[str]]:
    """The libraries that a 64-bit ELF file needs, and the folders it names to find them in."""
    needed, folders = [], []
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        table, size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
        sections = [struct.unpack_from("<4xI16xQQI", elf, table + i * size) for i in range(count)]
        for kind, offset, length, link in sections:
            if kind != _SHT_DYNAMIC:
                continue
            for tag, value in struct.iter_unpack("<qQ", elf[offset : offset + length]):
                if tag in (_DT_NEEDED, _DT_RPATH, _DT_RUNPATH):
                    start = sections[link][1] + value
                    text = os.fsdecode(elf[start : elf.find(b"\0", start)])
                    if tag == _DT_NEEDED:
                        needed.append(text)
                    else:
                        folders += text.replace("$ORIGIN", str(library.parent)).split(":")
    return needed, folders


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def _path_of(handle: ctypes.CDLL) -> Path:
    link = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(
        ctypes.c_void_p(handle._handle), _RTLD_DI_LINKMAP, ctypes.byref(link)
    )
    return Path(os.fsdecode(link.contents.name)).resolve()


def _load(name: str, folders: list[str]) -> Library:
    try:
        return Library(name, _path_of(ctypes.CDLL(name, os.RTLD_NOLOAD)))
    except OSError:
        search = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *folders]
    files = (Path(folder, name) for folder in search if folder)
    try:
        return Library(name, _path_of(ctypes.CDLL(str(next(filter(Path.exists, files), name)))))
    except OSError as error:
        return Library(name, None, str(error))


def load_for(library: Path) -> list[Library]:
    """Load the ROCm libraries that ``library`` needs, and say how each fared."""
    try:
        needed, folders = dependencies(library)
    except (OSError, ValueError, IndexError, struct.error) as error:
        return [Library(library.name, None, f"{library} cannot be read: {error}")]
    return [_load(name, folders) for name in needed if _ROCM.match(name)]


def versions(loaded: list[Library]) -> dict[str, str]:
    """The name and size of each library that shapes a program. ROCm's names hold its version."""
    found: dict[str, str] = {}
    pending = list(loaded)
    while pending:
        library = pending.pop()
        if library.path and library.name not in found and _SHAPES_PROGRAMS.match(library.name):
            found[library.name] = f"{library.path.name} ({library.path.stat().st_size} bytes)"
            pending += load_for(library.path)
    return dict(sorted(found.items()))


def gpus(loaded: list[Library]) -> list[Device]:
    path = next((item.path for item in loaded if item.name.startswith("libamdhip64")), None)
    if path is None:
        raise ProviderError("the provider does not link HIP, so its GPU cannot be identified")
    hip = ctypes.CDLL(str(path))
    count = ctypes.c_int(0)
    if (status := hip.hipGetDeviceCount(ctypes.byref(count))) or not count.value:
        raise ProviderError(
            f"HIP sees no AMD GPU (HIP error {status}). Check that /dev/kfd and /dev/dri can be "
            "opened, and HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES"
        )
    if not hasattr(hip, "hipGetDevicePropertiesR0600"):
        raise ProviderError(f"{path} is older than ROCm 6.0; install a later ROCm")
    devices = []
    for index in range(count.value):
        # hipDeviceProp_tR0600, whose layout is frozen: name, uuid, multiProcessorCount, gcnArchName
        properties = ctypes.create_string_buffer(4096)
        if status := hip.hipGetDevicePropertiesR0600(properties, index):
            raise ProviderError(f"HIP cannot describe GPU {index} (HIP error {status})")
        name, serial, units, arch = struct.unpack_from("<256s16s116xi768x256s", properties.raw)
        name, arch = (text.partition(b"\0")[0].decode(errors="replace") for text in (name, arch))
        devices.append(Device(f"{name} ({arch}, {units} CUs)", serial.hex()))
    return devices
