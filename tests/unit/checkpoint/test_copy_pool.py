import time

import pytest
import torch

from vllm_ds4_overlay.checkpoint.slicing import copy_pool


def test_every_job_has_run_when_the_block_ends():
    done = []
    with copy_pool(torch.device("cpu")) as run:
        for number in range(200):
            run(lambda number=number: (time.sleep(0.001), done.append(number)))
    assert sorted(done) == list(range(200))


@pytest.mark.parametrize("failing", [0, 199])
def test_a_failed_copy_stops_the_load(failing):
    with pytest.raises(ZeroDivisionError), copy_pool(torch.device("cpu")) as run:
        for number in range(200):
            run(lambda number=number: 1 / (number - failing))
