"""Scratch copies of csrc/, with or without a planted bug, and the C++ programs built on them."""

import os
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from vllm_ds4_overlay.base.bundled import bundled
from vllm_ds4_overlay.transport.abi import PACK_BYTES
from vllm_ds4_overlay.transport.communicator import FORMAT_OF
from vllm_ds4_overlay.transport.layout import ChannelLayout
from vllm_ds4_overlay.transport.selftest import patterns

HERE = Path(__file__).parent
NO_INLINING = ("-w", "-Dalways_inline=unused", "-Dflatten=unused")  # Much quicker to compile.
SIZES = (1, 3, 8, 9, 40, 65, 130, 400)


def need(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def compile_quickly(folder):
    """For a rank of a test that needs a build of its own, but not an optimised one."""
    script, flags = folder / f"cxx{os.getpid()}", " ".join(NO_INLINING)
    script.write_text(f'echo >>{folder / "compilations"}; exec g++ "$@" -O0 {flags}')
    os.environ.update(XDG_CACHE_HOME=str(folder), CXX=f"sh {script}")


def edited_csrc(folder, *edits):
    """Each edit is (file, old, new), and must match exactly once."""
    copy = Path(shutil.copytree(bundled("csrc"), folder / "csrc"))
    for name, old, new in edits:
        text = (copy / name).read_text()
        assert text.count(old) == 1, f"{name} has {text.count(old)} of {old!r}"
        (copy / name).write_text(text.replace(old, new))
    return copy


def build(source, folder, world, *flags, edits=(), compiler="g++"):
    program = folder / Path(source).stem
    include = f"-I{edited_csrc(folder, *edits)}"
    command = [compiler, "-std=c++17", "-fno-strict-aliasing", f"-DDS4_WORLD={world}", include]
    subprocess.run([*command, *flags, HERE / source, "-o", program], check=True)
    return program


def scripted(dtype, two_shot, terms):
    """One call in the form that script.h reads."""
    head = struct.pack("3I", terms[0].nbytes, FORMAT_OF[dtype], two_shot)
    return head + b"".join(array.tobytes() for array in [*terms, patterns.exact_sum(terms, dtype)])


def script_of(world, max_bytes, calls):
    """The product's own sizes for both placements, and then the calls."""
    sizes = [
        getattr(ChannelLayout(world, max_bytes, at_sender), f"{part}_bytes") // PACK_BYTES
        for at_sender in (False, True)
        for part in ("buffer", "broadcast", "slice", "mailbox", "history")
    ]
    return struct.pack("10I", *sizes) + b"".join(calls)


def random_calls(world, count, seed, sizes=SIZES):
    """A third of the calls repeat the data of the one before, so slots meet the same word again."""
    chance, calls = random.Random(seed), []
    for call in range(count):
        if not calls or chance.randrange(3):
            dtype, two_shot = chance.choice(list(FORMAT_OF)), chance.randrange(2)
            terms = patterns.mixed_terms(dtype, chance.choice(sizes), world, seed * count + call)
        calls.append(scripted(dtype, two_shot, terms))
    return calls


def random_script(world, count, seed, sizes=SIZES):
    return script_of(world, 4 * max(sizes), random_calls(world, count, seed, sizes))


def verdict(command, script):
    result = subprocess.run(list(map(str, command)), input=script, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().strip()
