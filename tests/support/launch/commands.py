"""Runs the command as a user does, and stands in for the one program that needs a GPU."""

import json
import os
import shlex
import signal
import site
import socket
import subprocess
import sysconfig
import venv
from pathlib import Path
from unittest import mock

import pytest

from tests.support.bench.commands import cli
from tests.support.real_data import DATA, real_config
from vllm_ds4_overlay.launch.command import launch_of, read_deployment
from vllm_ds4_overlay.launch.profile import load_profile
from vllm_ds4_overlay.models import RELEASES, find_release
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

SCRIPTS = sysconfig.get_path("scripts")
COMMAND = str(Path(SCRIPTS, "vllm-ds4"))


def environment(**added):
    path = f"{SCRIPTS}:{os.environ['PATH']}"
    return {"PATH": path, "HOME": os.environ["HOME"], "HF_HUB_OFFLINE": "1", **added}


def run(*arguments, command=COMMAND, **env):
    words = [command, *map(str, arguments)]
    done = subprocess.run(words, env=environment(**env), capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def call(*arguments, **env):
    """Like `run`, but in this process, for a command that neither execs nor needs a child."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch.dict(os.environ, environment(**env), clear=True):
            return cli("", *arguments)
    finally:
        signal.signal(signal.SIGTERM, handler)  # the doctor sets its own


def launch(profile, *overrides, flags=()):
    return launch_of(read_deployment(load_profile(str(profile), overrides), flags))


def flag(node, name):
    value = node.argv[node.argv.index(name) + 1]
    return json.loads(value) if value.startswith("{") else value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def program(folder, name, script):
    """Returns a PATH on which it comes first."""
    path = folder / "bin" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return f"{path.parent}:{environment()['PATH']}"


def tool_environment(folder, vllm=None):
    """A `vllm-ds4` in an environment of its own, off PATH, with this script as its `vllm`."""
    venv.create(home := folder / "tool", symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    ours = site.getsitepackages()[0]
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
    main = "from vllm_ds4_overlay.cli.main import main; main()"
    program(home, "vllm-ds4", f'exec {shlex.join([f"{home}/bin/python", "-c", main])} "$@"')
    if vllm:
        program(home, "vllm", vllm)
    return home / "bin/vllm-ds4"


def nvidia_smi(folder, mebibytes, capability="12.0", used=2, driver="580.95.05"):
    """`capability` is of all the GPUs, or a list with each one's."""
    chips = [capability] * len(mebibytes) if isinstance(capability, str) else capability
    rows = [
        f"{n}, GPU-{n}abc, NVIDIA Card, 00000000:E{n}:00.0, {chip}, {driver}, {size}, {used}"
        for n, (size, chip) in enumerate(zip(mebibytes, chips, strict=True))
    ]
    return program(folder, "nvidia-smi", f"printf '%s\\n' {shlex.join(rows)}")


def nvcc(folder, release):
    return program(folder, "nvcc", f"echo 'Cuda compilation tools, release {release}, V0'")


def release_config(name):
    """The real one where it is at hand; else one made from the built-in sizes."""
    release = find_release(name)
    if DATA.is_dir():  # DeepSeek gives 0731 as having the structure of Flash-DSpark
        return real_config(release.partition("/")[2].replace("DSpark", "0731"))
    sizes, config = RELEASES[release], tiny_config()
    config |= sizes | {"quantization_config": config["quantization_config"]}
    config["rope_scaling"]["original_max_position_embeddings"] = 1 << 16
    if "dspark_target_layer_ids" in sizes:
        config |= {"dspark_block_size": 5, "dspark_noise_token_id": 7}
    return config


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "VLLM_API_KEY", "VLLM_B12X_MOE_FP4_FORCE_A16"):
        monkeypatch.delenv(name, raising=False)
    for name in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"):  # the suite's own, which a profile replaces
        monkeypatch.delenv(name, raising=False)
