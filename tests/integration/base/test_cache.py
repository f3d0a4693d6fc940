"""A real compiled library in the cache."""

import subprocess
import sys

from tests.support.transport.programs import need
from vllm_ds4_overlay.base.cache import cache_path


@need("g++")
def test_a_cut_kernel_is_rebuilt_instead_of_crashing_the_process(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load = "from vllm_ds4_overlay.transport.compiler import host_library; host_library(2)"
    subprocess.run([sys.executable, "-c", load], check=True)
    (library,) = cache_path("").glob("*.so")
    library.write_bytes(library.read_bytes()[:4096])
    subprocess.run([sys.executable, "-c", load], check=True)
