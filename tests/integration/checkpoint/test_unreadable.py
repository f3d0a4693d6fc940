"""A checkpoint that the loader could not read is refused for the right reason."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tests.support.checkpoint.sparse import write_file
from tests.support.launch.commands import COMMAND
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.checkpoint.headers import INDEX
from vllm_ds4_overlay.checkpoint.inspection import inspect
from vllm_ds4_overlay.checkpoint.source import offline_config
from vllm_ds4_overlay.checkpoint.tiny import write_tokenizer
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

WEIGHTS = "model.safetensors"
FILES = {
    "config.json": tiny_config(),
    "generation_config.json": {},
    "special_tokens_map.json": {},
    "added_tokens.json": {},
    INDEX: {"weight_map": {"a": WEIGHTS}},
}
# Root may read anything, unless it gives up these capabilities.
AS_A_USER = [] if os.getuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, 300)
    write_file(folder / WEIGHTS, [("a", "I8", (4,))])
    for name, document in FILES.items():
        (folder / name).write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("model", "closed", "mode"),
    [
        ("{}/models/tiny", "blobs", 0),
        ("{}/models/tiny", "models", 0),
        ("{}/models/tiny", "models/tiny", 0o111),
        ("someone/tiny", "hub", 0),
    ],
)
def test_a_closed_folder_is_not_taken_for_a_missing_download(model, closed, mode):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write(root / "models/tiny")
        for folder in ("blobs", "hub"):
            (root / folder).mkdir()
        weights = root / "models/tiny" / WEIGHTS
        weights.symlink_to(weights.rename(root / "blobs/0"))
        (root / closed).chmod(mode)
        done = subprocess.run(
            [*AS_A_USER, COMMAND, "verify", model.format(root), "--tp", "3"],
            env=os.environ | {"HF_HUB_CACHE": str(root / "hub"), "HF_HUB_OFFLINE": "1"},
            cwd=root,
            capture_output=True,
            text=True,
        )
    said = done.stdout + done.stderr
    assert done.returncode == (1 if closed == "blobs" else 2) and "download" not in said
    assert "Permission denied" in said and name in said


def loader_reads(folder):
    from vllm.model_executor.model_loader.weight_utils import get_safetensors_files_in_index

    try:
        for loader in (AutoConfig, AutoTokenizer, GenerationConfig):
            loader.from_pretrained(folder)
        get_safetensors_files_in_index(str(folder), INDEX)
    except (OSError, ValueError):
        return False
    return True


def problems(folder):
    try:
        offline_config(str(folder))
        return inspect(folder, None).problems
    except BadInputError as error:
        return [str(error)]


@pytest.mark.parametrize("name", [*FILES, "tokenizer.json", "tokenizer_config.json"])
def test_a_json_file_passes_only_in_an_encoding_that_the_loader_reads(tmp_path, name):
    write(tmp_path)
    text = (tmp_path / name).read_text().replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        found = problems(tmp_path)
        assert (not found) == loader_reads(tmp_path) == (encoding == "utf-8")
        if encoding in ("utf-8-sig", "utf-16"):
            assert f"{name} starts with a byte-order mark" in found[0]
