"""Prints the GPUs and the `gpu` tests as JSON. It is a program, since it takes a CUDA context."""

import json
import sys
from contextlib import redirect_stdout

import torch

from tests.support import ROOT

TESTS = ROOT / "tests"


class _Collector:
    tests = None

    def pytest_collection_finish(self, session):
        self.tests = {item.nodeid: item.get_closest_marker("gpu").kwargs for item in session.items}


def gpu_tests():
    """The arguments of each test's marker, by its id. It is None if pytest cannot collect them."""
    try:
        import pytest
    except ImportError:
        return None
    # Importing every test would take long, and would need packages that these do not.
    files = [str(path) for path in TESTS.rglob("test_*.py") if "mark.gpu" in path.read_text()]
    collector = _Collector()
    with redirect_stdout(sys.stderr):
        options = ["--collect-only", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
        status = pytest.main([*options, *sorted(files, reverse=True)], [collector])
    return None if status else collector.tests


if __name__ == "__main__":
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    free = torch.cuda.mem_get_info(0)[0] if gpus else 0
    tests = gpu_tests() if gpus else None
    print(f"\n{json.dumps({'gpus': gpus, 'free_bytes': free, 'tests': tests})}")
