"""JAX's real ROCm plugin, and the libraries that it needs in order to load.

XLA generates its own kernels and needs only HIP to run them. The plugin also links rocBLAS, MIOpen
and others, for which empty libraries stand in. A call into one of those fails, and names itself.
"""

import re
import sys
from importlib import metadata
from pathlib import Path

from ci.simulator.build import BuildError, built_once, compile_objects, link, run, unpack_wheels

_PLUGIN = "jax_plugins/xla_rocm7"
_BINARIES = (f"{_PLUGIN}/xla_rocm_plugin.so", "jax_rocm7_plugin/rocm_plugin_extension.so")
# The plugin counts GPUs in /sys/class/kfd before it asks HIP. Only our private copy is changed.
_SEE_ONE_GPU = "\nhardware_utils.num_available_amd_gpus = lambda stop_at=None: 1\n"

_ROCM_SYMBOL = re.compile(r"hip|miopen|roc|nccl|rsmi|_ZNK?13hipblaslt")
_CALLED_AT_START = re.compile(
    r"rocblas_(create|destroy)_handle|rocblas_set_stream|hipblasLt(Create|Destroy)|rocprofiler"
    r"|miopen(Create(WithStream)?|Destroy|SetStream|GetVersion)$"
)

# An allocation for each array, so that bounds mean something.
ALLOCATOR = "platform"
# There are no graphs, no times to tune by, and no ROCm folder with a linker or bitcode.
XLA_FLAGS = (
    "--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0 "
    "--xla_gpu_use_inprocess_lld=true --xla_gpu_use_embeded_device_lib=true"
)


def plugin_folder() -> Path:
    """A folder for ``PYTHONPATH``, with the plugin for the installed jaxlib."""
    try:
        version = metadata.version("jaxlib")
    except metadata.PackageNotFoundError:
        raise BuildError("jaxlib is not installed") from None

    def install(folder: Path) -> None:
        unpack_wheels(folder, f"jax-rocm7-pjrt=={version}", f"jax-rocm7-plugin=={version}")
        with (folder / _PLUGIN / "__init__.py").open("a") as module:
            module.write(_SEE_ONE_GPU)

    return built_once("jax", [version, sys.version_info[:2], _SEE_ONE_GPU], install)


def library_folder(plugin: Path) -> Path:
    """A folder with a ``libamdhip64.so`` for both Triton and XLA, and the empty libraries."""
    binaries, objects = [plugin / name for name in _BINARIES], compile_objects()

    def build(folder: Path) -> None:
        wanted = [name.partition("@") for name in _symbols("-D", "--undefined-only", *binaries)]
        wanted = [symbol for symbol in wanted if _ROCM_SYMBOL.match(symbol[0])]
        absent = {name for name, _, _ in wanted} - _symbols("--defined-only", *objects)
        stubs = folder / "absent.c"
        stubs.write_text("#include <stdio.h>\n" + "".join(map(_stub, sorted(absent))))
        run("gcc", "-fPIC", "-c", stubs, "-o", folder / "absent.o")
        # The loader checks that a library defines each symbol version that is asked of it.
        versions = {version for _, _, version in wanted if version}
        (folder / "versions").write_text("".join(f"{version} {{}};\n" for version in versions))
        script = f"-Wl,--version-script={folder / 'versions'}"
        link(folder / "libamdhip64.so", script, folder / "absent.o", *objects)
        (folder / "libamdhip64.so.7").symlink_to("libamdhip64.so")
        needed = run("readelf", "--dynamic", *binaries)
        for name in set(re.findall(r"\[(lib(?:roc|rccl|hip|MIOpen)[^]]*)\]", needed)):
            run("gcc", "-shared", script, "-x", "c", "/dev/null", "-o", folder / name)

    return built_once("rocm", [plugin, *objects, Path(__file__).read_text()], build)


def _symbols(*arguments: str | Path) -> set[str]:
    return {line.split()[-1] for line in run("nm", *arguments).splitlines() if line.strip()}


def _stub(name: str) -> str:
    if _CALLED_AT_START.match(name):
        return f"int {name}() {{ return 0; }}\n"
    return f'int {name}() {{ fputs("simulator: there is no {name}\\n", stderr); return 1; }}\n'
