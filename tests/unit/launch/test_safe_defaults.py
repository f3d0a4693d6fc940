"""A launch guesses nothing about its model, and tells no one else what it holds."""

import json
import os

import pytest

from tests.support.launch.commands import launch, run
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch.command import process_environment
from vllm_ds4_overlay.launch.profile import load_profile

SECRET = "s3cret-value"
OF_A_MODEL = {"--block-size", "--tokenizer-mode", "--reasoning-parser", "--tool-call-parser"}


def test_an_unknown_model_gets_no_guessed_flag(written, tmp_path):
    absent = launch("4x-rtxpro6000-v41", "MODEL=deepseek-ai/DeepSeek-V4.1-Flash-1017")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    for found in (absent, written(f"MODEL={tmp_path}")):
        assert not {*OF_A_MODEL, "--enable-auto-tool-choice"} & set(found.nodes[0].argv)
    assert "Flash-1017 is not on this host" in absent.warnings[0]
    assert set(launch("3x-rtxpro6000").nodes[0].argv) >= OF_A_MODEL


@pytest.mark.parametrize("site", ["https://hub.example/", "HTTP://hub.example/", "example.co/"])
def test_the_address_of_a_models_page_is_refused(written, site):
    with pytest.raises(BadInputError, match=r"MODEL cannot be .* the hub id alone"):
        written(f"MODEL={site}deepseek-ai/DeepSeek-V4-Flash")


@pytest.mark.parametrize(
    ("text", "inherited", "sent"),
    [
        ("", None, False),
        ("", "true", False),
        ("VLLM_NO_USAGE_STATS=yes", None, False),
        ("VLLM_NO_USAGE_STATS=0", "1", True),
        ("", "0", True),
    ],
)
def test_usage_statistics_are_off_unless_turned_on(written, monkeypatch, text, inherited, sent):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", inherited or "")
    (node,) = written(f"TP=3\n{text}").nodes
    assert (process_environment(node)["VLLM_NO_USAGE_STATS"] != "1") == sent


@pytest.mark.parametrize(
    ("line", "mode", "warned"),
    [
        (f"API_KEY={SECRET}", 0o644, True),
        (f"EXTRA_ARGS=--hf-token {SECRET}", 0o640, True),
        (f"HTTPS_PROXY=http://me:{SECRET}@127.0.0.1:9", 0o604, True),
        (f"API_KEY={SECRET}", 0o600, False),
        ("API_KEY=${MY_KEY}", 0o644, False),
        ("API_KEY=\nALLOW_NO_KEY=1", 0o644, False),
    ],
)
def test_a_secret_that_others_can_read_is_warned_of(tmp_path, monkeypatch, line, mode, warned):
    monkeypatch.setenv("MY_KEY", SECRET)
    (path := tmp_path / "mine.env").write_text(f"TP=3\n{line}\n")
    path.chmod(mode)
    warnings = launch(path).warnings
    assert [f"chmod 600 {path}" in one and SECRET not in one for one in warnings] == [True] * warned


def test_a_dry_run_shows_no_password_that_holds_a_slash(tmp_path):
    url = f"https://me:ab/{SECRET}@127.0.0.1/v1"
    keys = (f"HTTPS_PROXY={url}", f"OTLP_TRACES_ENDPOINT={url}")
    done = run("serve", "3x-rtxpro6000", *keys, "--dry-run")
    assert done.returncode == 0 and SECRET not in done.stdout + done.stderr


def test_a_profile_in_a_closed_folder_is_not_called_missing(tmp_path):
    (folder := tmp_path / "closed").mkdir()
    (folder / "mine.env").write_text("TP=3")
    folder.chmod(0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may read anything
    try:
        with pytest.raises(BadInputError, match="Permission denied"):
            load_profile(str(folder / "mine.env"))
    finally:
        os.seteuid(user)
        folder.chmod(0o700)
