"""Spin tries every interleaving of the buffer rotations, with the constants that csrc/ has."""

import re
import subprocess

import pytest

from tests.support.transport.programs import HERE, need
from vllm_ds4_overlay.transport.abi import RECEIVER_BUFFERS, SENDER_BUFFERS

pytestmark = need("spin", "gcc")

AT_RECEIVER = {"AT_SENDER": 0, "BUFFERS": RECEIVER_BUFFERS}
AT_SENDER = {"AT_SENDER": 1, "BUFFERS": SENDER_BUFFERS}


def faults(folder, defines):
    """Searches for an interleaving with a wrong word, and then for one with a lost word."""

    def run(*command):
        ran = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
        return ran.stdout

    def finds(ignoring):
        output = run("./pan", "-w20", ignoring)
        found = int(re.search(r"errors: (\d+)", output)[1])
        assert found or "Search not completed" not in output
        assert "depth too small" not in output
        return found

    run("spin", *(f"-D{name}={n}" for name, n in defines.items()), "-a", HERE / "buffers.pml")
    run("gcc", "-w", "-DSAFETY", "-o", "pan", "pan.c")
    return {name for name, ignoring in {"wrong": "-E", "lost": "-A"}.items() if finds(ignoring)}


@pytest.mark.parametrize("defines", [AT_RECEIVER, AT_SENDER], ids=["receiver", "sender"])
def test_no_interleaving_accepts_a_wrong_word_or_waits_for_ever(tmp_path, defines):
    assert faults(tmp_path, defines) == set()


@pytest.mark.thorough
def test_the_readers_of_one_store_need_not_see_it_at_the_same_time(tmp_path):
    assert faults(tmp_path, AT_SENDER | {"EACH_READER": 1}) == set()


def test_a_wipe_that_outlived_its_grid_could_lose_a_word_but_never_give_a_wrong_one(tmp_path):
    assert faults(tmp_path, AT_RECEIVER | {"LATE_WIPES": 1}) == {"lost"}


@pytest.mark.parametrize(
    ("defines", "fault"),
    [
        (AT_RECEIVER | {"BUFFERS": RECEIVER_BUFFERS - 1}, "lost"),
        (AT_SENDER | {"BUFFERS": SENDER_BUFFERS - 1}, "wrong"),
        (AT_SENDER | {"NO_REPEAT": 1}, "lost"),
    ],
)
def test_the_model_refutes_cheaper_schemes(tmp_path, defines, fault):
    assert fault in faults(tmp_path, defines)
