"""`verify` as a process of its own: on checkpoints of full size, and under a cap on memory."""

import json

import pytest

from tests.support.checkpoint.sparse import planned_tensors, write_sparse
from tests.support.launch.commands import COMMAND, run
from tests.support.real_data import FLASH, FLASH_0731, needs_real_data, real_config, real_tensors
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.models import RELEASES
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH as FLASH_RELEASE


@needs_real_data
@pytest.mark.parametrize(
    ("name", "count", "draft"),
    [pytest.param(FLASH, 69187, "mtp", marks=pytest.mark.thorough), (FLASH_0731, 72317, "dspark")],
)
def test_the_released_headers_pass(tmp_path, name, count, draft):
    """In 2 GB of address space, which no file of theirs would fit into."""
    write_sparse(tmp_path, real_config(name), real_tensors(name), 48, filled=False)
    found = json.loads(capped("verify", tmp_path, "--tp", 3, "--json", DS4_ALLOW_ZEROS="1").stdout)
    assert (found["problems"], found["tensors"], found["draft"]) == ([], count, draft)


def capped(*arguments, **env):
    return run("-c", 'ulimit -v 2000000; exec "$@"', "sh", COMMAND, *arguments, command="sh", **env)


def test_a_checkpoint_of_full_size_with_nothing_on_disk_fails(tmp_path):
    config = RELEASES[FLASH_RELEASE]
    write_sparse(tmp_path, config, planned_tensors(config), 48, filled=False)
    done = capped("verify", tmp_path, "--tp", 3)
    assert done.returncode == 1 and "and 44 more: each has zeros in place of" in done.stdout


def test_deep_says_in_one_line_that_torch_does_not_fit_under_a_memory_cap(checkpoint):
    done = capped("verify", checkpoint(), "--tp", 3, "--deep")
    assert done.returncode == 0 or "raise the limit on memory" in done.stderr.splitlines()[-1]


def test_deep_rejoins_real_bytes_with_progress_apart_from_the_result(checkpoint):
    done = run("verify", checkpoint(Draft.DSPARK), "--tp", 7, "--deep", "--json")
    found = json.loads(done.stdout)
    assert found["ok"] and found["rejoined_tensors"] == 429 and "1 of 1 files" in done.stderr
