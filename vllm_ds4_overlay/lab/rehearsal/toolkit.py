"""The CUDA toolkit of a rehearsal, which is made of the wheels that vLLM installs.

So a rehearsal needs no toolkit on the host, and gives the same result on every host.
"""

import shlex
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from vllm_ds4_overlay.base.errors import Ds4Error

# FlashInfer builds whole libraries, most of which serve other models and number formats. These
# sources become empty objects. Functions are bound when first called, so a launch that does reach
# one of theirs stops with the missing symbol's name.
_UNUSED_SOURCES = (
    *(f"*/sparse_mla_sm120/*{other}*.cu" for other in ("dsv32", "dsv41", "nvfp4")),
    *(f"*/moe_gemm_kernels_{types}.cu" for types in ("fp16_*", "fp32_*", "*_uint?")),
    *(f"*/cutlass_instantiations/120/*/{chip}/*.cu" for chip in (80, 90)),
)
_NVCC = """#!/bin/sh
unused= previous=
for word; do
  case $previous in -o) object=$word ;; -MF) headers=$word ;; esac
  case $word in {unused}) unused=$word ;; esac
  previous=$word
done
[ "$unused" ] || exec {nvcc} "$@"
echo "$object:" > "$headers"
exec g++ -c -x c /dev/null -o "$object"
"""


@dataclass(frozen=True)
class Wheels:
    cuda: Path  # with bin, include, lib and nvvm
    nccl: Path
    cute_runtime: Path
    nvml_bindings: Path
    versions: tuple[str, ...]


_FILES = {
    "nvidia-cuda-nvcc": "nvidia/cu13",
    "nvidia-nccl-cu13": "nvidia/nccl",
    "nvidia-cutlass-dsl-libs-cu13": "nvidia_cutlass_dsl/cu13/lib/libcute_dsl_runtime.so",
    "nvidia-ml-py": "pynvml.py",
}


@cache
def find_wheels() -> Wheels:
    try:
        found = [metadata.distribution(name) for name in _FILES]
    except metadata.PackageNotFoundError as error:
        raise Ds4Error(
            f"a rehearsal needs {error.name}, which vLLM's CUDA 13 build installs; "
            "rehearse in an environment that has that build"
        ) from None
    cuda, nccl, cute, nvml = (
        Path(str(wheel.locate_file(path))).resolve()
        for wheel, path in zip(found, _FILES.values(), strict=True)
    )
    return Wheels(cuda, nccl, cute, nvml, tuple(wheel.version for wheel in found))


def lay_out(home: Path, wheels: Wheels) -> None:
    """Makes `home` what libraries expect of `CUDA_HOME`. The wheels lack the linker's names."""
    for folder in ("bin", "lib64/stubs"):
        (home / folder).mkdir(parents=True)
    for name in ("include", "nvvm"):
        (home / name).symlink_to(wheels.cuda / name)
    (home / "lib").symlink_to("lib64")
    for library in (wheels.cuda / "lib").iterdir():
        (home / "lib64" / library.name).symlink_to(library)
        stem, versioned, _ = library.name.partition(".so.")
        if versioned and not (home / "lib64" / f"{stem}.so").is_symlink():
            (home / "lib64" / f"{stem}.so").symlink_to(library)
    for program in (wheels.cuda / "bin").iterdir():
        if program.name != "nvcc":
            (home / "bin" / program.name).symlink_to(program)
    real = shlex.quote(str(wheels.cuda / "bin/nvcc"))
    (home / "bin/nvcc").write_text(_NVCC.format(unused="|".join(_UNUSED_SOURCES), nvcc=real))
    (home / "bin/nvcc").chmod(0o755)
