"""What the `gpu` tests have in common. scripts/gpu-checks gives each of them a process."""

import os
import pickle
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.gpu_checks.steps import SHARED
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.files import write_whole
from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
from vllm_ds4_overlay.lab.demo import one_gpu

_MARLINS_CUDA = 13020  # vLLM's wheel has Marlin compiled for 8.x, and as this CUDA's PTX.


class Shared:
    """Makes each thing once for all the tests of a run. Without a GPU, it skips the test."""

    def __init__(self, tmp_path_factory):
        try:
            one_gpu.first_gpu()
        except BadInputError:
            pytest.skip("needs an Ampere or later GPU")
        self._folder = Path(os.environ.get(SHARED) or tmp_path_factory.getbasetemp())

    def once(self, name, make):
        path = self._folder / f"{name}.pickle"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_whole(path, pickle.dumps(make()))
        return pickle.loads(path.read_bytes())

    def checkpoint(self, draft=Draft.DSPARK):
        """The target's weights are the same whichever draft is written beside them."""
        folder, config = (
            self._folder / f"wide-{draft}",
            one_gpu.config(draft, **one_gpu.FLASH_WIDTHS),
        )
        self.once(folder.name, lambda: write_checkpoint(folder, config))
        return folder


def chip():
    """The first GPU's major compute capability, or None."""
    return torch.cuda.get_device_capability()[0] if torch.cuda.device_count() else None


def marlin_or_humming():
    """Marlin is Ampere's backend. On a later chip, an older driver cannot compile its PTX."""
    if chip() in (None, 8):
        return "marlin"
    from cuda.bindings import driver

    return "marlin" if driver.cuDriverGetVersion()[1] >= _MARLINS_CUDA else "humming"
