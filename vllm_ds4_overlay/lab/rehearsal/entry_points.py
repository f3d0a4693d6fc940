"""Generates the entry points that `csrc/null_gpu` does not define.

Each is a stub that notes its own name. One that would have to return data also fails.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_PROTOTYPE = re.compile(r"\b((?:cu|nccl)\w+)\s*\(([^;{}#]*)\)\s*;")
_DRIVER_TYPEDEF = re.compile(r"\*PFN_(cu\w+?)_v(\d{4,5})\)")
_PER_THREAD_STREAM = re.compile(r"_pt(?:sz|ds)$")
# By the start of a name, the code with which that library says "not supported".
_NOT_SUPPORTED = {"cublas": 15, "nccl": 5, "nvml": 3, "": 801}


def calls_without_results(headers: str) -> set[str]:
    """The functions that have no pointer to write a result through."""
    parameters: dict[str, list[str]] = defaultdict(list)
    for name, listed in _PROTOTYPE.findall(_COMMENT.sub("", headers)):
        parameters[name] += listed.split(",")
    return {name for name, listed in parameters.items() if not any(map(_is_output, listed))}


def _is_output(parameter: str) -> bool:
    depth = parameter.count("*") + parameter.count("[")
    return depth > 1 or (depth == 1 and not parameter.lstrip().startswith("const"))


def driver_versions(typedefs: str) -> dict[tuple[str, int], str]:
    """The symbol of each driver function from each CUDA version on: `cuMemAlloc_v2` from 3.2."""
    versions: dict[str, set[int]] = defaultdict(set)
    for name, version in _DRIVER_TYPEDEF.findall(typedefs):
        versions[name].add(int(version))
    return {
        (name, version): name + f"_v{number}" * (number > 1)
        for name, listed in versions.items()
        for number, version in enumerate(sorted(listed), start=1)
    }


def aliases(names: Collection[str], defined: Collection[str]) -> dict[str, str]:
    """Other names of functions that are defined: per-thread streams, and CuTe DSL's wrappers."""
    found = {}
    for name in names:
        plain = _PER_THREAD_STREAM.sub("", re.sub(r"^_(?=cu)", "", name))
        plain = {"cudaLaunchKernelEx": "cudaLaunchKernelExC"}.get(plain, plain)
        if name not in defined and plain in defined:
            found[name] = plain
    return found


def source(
    stubs: Collection[str], without_results: Collection[str], driver: Mapping[tuple[str, int], str]
) -> Iterator[str]:
    """Lines of C."""
    yield "int ds4_null_gpu_unknown(const char*, int, void*), strcmp(const char*, const char*);"
    yield "#define NOTED(code) ds4_null_gpu_unknown(__func__, code, __builtin_return_address(0))"
    for name in sorted(stubs):
        failure = next(code for start, code in _NOT_SUPPORTED.items() if name.startswith(start))
        declared = re.sub(r"(_v\d)?(_pt..)?$", "", name.lstrip("_"))
        silent = "Get" not in name and {name, declared} & set(without_results)
        yield f"int {name}() {{ return NOTED({0 if silent else failure}); }}"
    yield from (f"int {symbol}();" for symbol in sorted(set(driver.values())))
    yield "static const struct { const char* name; int since; void* function; } table[] = {"
    for (name, version), symbol in sorted(driver.items(), reverse=True):
        yield f'{{"{name}", {version}, {symbol}}},'
    yield "};"
    yield "void* ds4_null_gpu_entry_point(const char* name, int version) {"
    yield "  for (unsigned n = 0; n < sizeof table / sizeof *table; ++n)"
    yield "    if (table[n].since <= version && !strcmp(table[n].name, name))"
    yield "      return table[n].function;"
    yield "  return 0;"
    yield "}"
