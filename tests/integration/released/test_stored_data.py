"""Files that earlier releases wrote or shipped still open. Never edit them: add a folder.

The results are of the scripted server in tests/support/bench, and say nothing about any real one.
"""

import json

import pytest
from dotenv import dotenv_values

from tests.support import ROOT
from tests.support.bench.commands import check, cli
from tests.support.launch.commands import flag, launch
from vllm_ds4_overlay.client.bench.loading import load

HERE = ROOT / "tests/released"
RECORDINGS = sorted(HERE.glob("*/logprobs.json"))
RESULTS = sorted(set(HERE.glob("*/*.json")) - set(RECORDINGS))


def stored(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


def values(document, at=()):
    if not isinstance(document, dict | list):
        return {at: document}
    parts = document.items() if isinstance(document, dict) else enumerate(document)
    return {key: leaf for name, part in parts for key, leaf in values(part, (*at, name)).items()}


@stored(RESULTS)
def test_a_result_opens_whole_and_can_be_compared(path):
    (result,) = load(path)
    written, read = (values(json.loads(text)) for text in (path.read_text(), result.as_json()))
    assert written.items() <= read.items()
    assert cli("bench compare", path, path).status == 0


@stored(RECORDINGS)
def test_a_recording_still_tells_a_right_server_from_a_wrong_one(serve, path):
    assert check(serve().url, "--against", path).status == 0
    assert check(serve(fault="skewed").url, "--against", path).status == 1


@stored(sorted(HERE.glob("*/*.env")))
def test_a_profile_launches_with_its_own_settings(path):
    keys, nodes = dotenv_values(path), launch(path).nodes
    flags = {"TP": "--tensor-parallel-size", "MAX_BATCHED": "--max-num-batched-tokens"}
    for node in nodes:
        assert {key: flag(node, name) for key, name in flags.items()}.items() <= keys.items()
