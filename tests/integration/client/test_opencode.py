"""The client configuration matches the server's."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.bench.commands import cli


def test_context_endpoint_and_sampling_come_from_the_profile():
    settings = cli("client opencode 3x-rtxpro6000 PORT=8123 SERVED_MODEL_NAME=flash").json
    provider = settings["provider"]["ds4"]
    assert settings["model"] == settings["small_model"] == "ds4/flash"
    assert provider["options"]["baseURL"] == "http://127.0.0.1:8123/v1"
    assert provider["models"]["flash"]["limit"]["context"] == 524288
    assert settings["agent"]["build"] == {"temperature": 1.0, "top_p": 0.95}
    assert "apiKey" not in provider["options"]


@pytest.mark.parametrize("flag", [""" '{"temperature": 0.6}'""", ".temperature=0.6"])
def test_a_profiles_own_sampling_wins(flag):
    done = cli(f"client opencode 3x-rtxpro6000 -- --override-generation-config{flag}")
    assert done.json["agent"]["build"] == {"temperature": 0.6, "top_p": 0.95}


def test_the_key_is_named_and_never_printed():
    done = cli("client opencode 3x-rtxpro6000 VLLM_API_KEY=s3cret")
    assert "s3cret" not in done.out and "{env:VLLM_API_KEY}" in done.out


@pytest.mark.parametrize(("keys", "asks"), [("", True), ("ALLOW_NO_KEY=1", False)])
def test_a_public_server_has_a_key_even_if_this_shell_does_not_know_it(keys, asks):
    done = cli(f"client opencode 3x-rtxpro6000 HOST=0.0.0.0 {keys}")
    assert ("apiKey" in done.json["provider"]["ds4"]["options"]) is asks


@pytest.mark.external
@pytest.mark.skipif(not shutil.which("opencode"), reason="opencode is not on PATH")
def test_opencode_itself_sends_what_the_configuration_says(serve, tmp_path):
    server = serve(key="k", model="deepseek-ai/flash")
    line = f"client opencode 3x-rtxpro6000 SERVED_MODEL_NAME={server.model} VLLM_API_KEY=k"
    Path("opencode.json").write_text(cli(f"{line} --url {server.url}").out)
    offline = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    env = os.environ | {f"OPENCODE_DISABLE_{name}": "1" for name in offline}
    env |= {"HOME": str(tmp_path), "PWD": str(tmp_path), "VLLM_API_KEY": "k"}
    command = ["opencode", "run", "What is the capital of Australia?"]
    server.fault = "no-auto-tools"  # a tool call would keep the agent going
    subprocess.run(command, env=env, stdin=subprocess.DEVNULL, timeout=180, check=True)
    (request,) = [request for request in server.requests if request.get("tools")]
    assert (request["model"], request["temperature"], request["top_p"]) == (server.model, 1, 0.95)
