"""Builds the null GPU from `csrc/null_gpu`, once for each set of CUDA wheels."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from vllm_ds4_overlay.base.bundled import bundled
from vllm_ds4_overlay.base.cache import cache_path, digest
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.lab.rehearsal import entry_points, toolkit
from vllm_ds4_overlay.lab.rehearsal.toolkit import Wheels
from vllm_ds4_overlay.transport.compiler import compiler_error

DRIVER, RUNTIME, NVML = "libcuda.so.1", "libcudart.so.13", "libnvidia-ml.so.1"
_CUTE_RUNTIME = "libcute_dsl_null_gpu.so"
_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cublas_api.h", "cublasLt.h")
_GENERATORS = ("build.py", "entry_points.py")


def cache_folder() -> Path:
    """Each Python environment has its own: compiled kernels hold the paths of its headers."""
    return cache_path("rehearsal") / digest(toolkit.find_wheels())


def libraries() -> Path:
    """The folder that holds the null GPU under each library's name."""
    here = Path(__file__).parent
    files = [*sorted((bundled("csrc") / "null_gpu").iterdir()), *(here / n for n in _GENERATORS)]
    return _made_once(f"null-gpu-{digest([file.read_bytes() for file in files])}", _build)


def cuda_home() -> Path:
    """It is apart from the libraries, since a new path makes FlashInfer compile all over again."""

    def make(home: Path, wheels: Wheels) -> None:
        toolkit.lay_out(home, wheels)
        shutil.copy(libraries() / DRIVER, home / "lib64/stubs/libcuda.so")

    return _made_once("cuda", make)


def cute_runtime() -> Path:
    """CuTe DSL's runtime behind the null GPU. b12x hashes this path into its cache keys."""

    def make(folder: Path, wheels: Wheels) -> None:
        cute, driver = wheels.cute_runtime, libraries() / DRIVER
        rpath = ("-Xlinker", f"-rpath={cute.parent}")
        _link(folder / _CUTE_RUNTIME, "-Wl,--no-as-needed", driver, cute, *rpath)

    return _made_once("cute", make) / _CUTE_RUNTIME


def _made_once(name: str, make: Callable[[Path, Wheels], None]) -> Path:
    folder = cache_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (draft := Path(scratch, name)).mkdir()
                make(draft, toolkit.find_wheels())
                draft.rename(folder)
    return folder


def _build(folder: Path, wheels: Wheels) -> None:
    include = (wheels.cuda / "include", wheels.nccl / "include")
    flags = ("-std=c++20", "-O1", "-fPIC", *(f"-I{path}" for path in include))

    def compiled(source: Path) -> Path:
        output = folder.parent / f"{source.stem}.o"
        _run("g++", *flags, "-c", source, "-o", output)
        return output

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compiled, sorted((bundled("csrc") / "null_gpu").glob("*.cpp"))))
    defined = _functions(*objects)
    driver = entry_points.driver_versions((include[0] / "cudaTypedefs.h").read_text())
    names = _public_names(wheels) | set(driver.values())
    aliases = entry_points.aliases(names, defined)
    headers = [*(include[0] / name for name in _HEADERS), include[1] / "nccl.h"]
    silent = entry_points.calls_without_results("".join(path.read_text() for path in headers))
    stubs, script = folder.parent / "stubs.c", folder.parent / "aliases.ld"
    stubs.write_text("\n".join(entry_points.source(names - defined - {*aliases}, silent, driver)))
    script.write_text("".join(f"{alias} = {name};\n" for alias, name in aliases.items()))
    _link(folder / DRIVER, *objects, script, "-Wl,-Bsymbolic-functions", "-ldl", "-x", "c", stubs)

    # These hold nothing themselves. Whoever opens one by name finds the null GPU behind it.
    version = folder.parent / "version.ld"
    version.write_text(f"{RUNTIME} {{}};")
    behind = ("-Wl,--no-as-needed", folder / DRIVER)
    _link(folder / RUNTIME, *behind, f"-Wl,--version-script={version}")
    _link(folder / NVML, *behind)
    (folder / "libcuda.so").symlink_to(DRIVER)
    (folder / "libcudart.so").symlink_to(RUNTIME)


def _public_names(wheels: Wheels) -> set[str]:
    shared = [wheels.cuda / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    exported = _functions("-D", *shared, wheels.nccl / "lib/libnccl.so.2")
    nvml = re.findall(r'_nvmlGetFunctionPointer\("(\w+)"', wheels.nvml_bindings.read_text())
    return {
        *(name for name in exported if re.match(r"(__)?cuda|cublas|nccl", name)),
        *(name for name in _functions("-D", wheels.cute_runtime) if name.startswith("_cu")),
        *re.findall(r"CUDAAPI (cu\w+)\(", (wheels.cuda / "include/cuda.h").read_text()),
        *nvml,
        *(name.partition("_v")[0] for name in nvml),
    }


def _functions(*arguments: str | Path) -> set[str]:
    return set(re.findall(r" [TW] (\w+)", _run("nm", "--defined-only", *arguments)))


def _link(library: Path, *inputs: str | Path) -> None:
    _run("g++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, *inputs)


def _run(program: str, *arguments: str | Path) -> str:
    if shutil.which(program) is None:
        raise Ds4Error(f"a rehearsal needs {program}, as nvcc does; install g++")
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise Ds4Error(f"the null GPU could not be built: {compiler_error(done.stderr)}")
    return done.stdout
