"""What a command or a profile becomes under the supervisor."""

import pytest

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch.command import launch_of, read_deployment
from vllm_ds4_overlay.launch.profile import load_profile
from vllm_ds4_overlay.supervisor import agent
from vllm_ds4_overlay.supervisor.policy import Drain, Policy
from vllm_ds4_overlay.supervisor.service import Workers, of_command, of_launch
from vllm_ds4_overlay.transport.settings import AllReduceSettings


@pytest.mark.parametrize(
    ("flags", "env", "seconds"),
    [
        ([], {}, "3600"),
        ([], {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "9", "DS4_ALLREDUCE_TIMEOUT": "9"}, "9"),
        (["--distributed-executor-backend", "ray"], {}, None),
        (["--nnodes=2"], {}, None),
        (["-n2"], {}, None),
        (["--nnod", "2"], {}, None),
        (["--nnodes", "1", "--a-flag-of-a-fork", "ray"], {}, "3600"),
    ],
)
def test_a_long_step_is_left_to_the_supervisor_where_it_sees_every_rank(
    monkeypatch, flags, env, seconds
):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    [node] = of_command("localhost:1", ["vllm", "serve", "m", "--host=::1", *flags], Policy()).nodes
    given = agent._environment(node.job)
    assert given.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS") == seconds
    assert given.get("DS4_ALLREDUCE_TIMEOUT") == seconds
    assert (AllReduceSettings.from_env(given).startup_timeout > 24 * 3600) == bool(seconds)


@pytest.mark.parametrize(
    "words",
    [
        "m --api-k KEY",
        "m --api_key=old --api-ke KEY",
        "--api-key=KEY m",
        "m --api-key KEY --fork 1",
    ],
)
def test_a_key_leaves_the_command_however_it_is_spelt(words):
    [node] = of_command("localhost:1", ["vllm", "serve", *words.split()], Policy()).nodes
    rest = [word for word in words.split() if word in ("m", "--fork", "1")]
    assert node.job.argv == ("vllm", "serve", *rest, "--shutdown-timeout=60")
    assert node.job.env["VLLM_API_KEY"] == "KEY" and "KEY" in node.secrets


def test_a_config_file_counts_and_a_flag_wins_over_it(tmp_path):
    (config := tmp_path / "flags.yaml").write_text("nnodes: 2\nshutdown-timeout: 7\n")
    argv = ["vllm", "serve", "m", "--shutdown_timeout", "300", "--config", str(config)]
    with pytest.raises(BadInputError, match="every interface"):
        of_command("localhost:1", argv, Policy())
    found = of_command("localhost:1", argv := [*argv, "--hos=::1"], Policy())
    assert found.drain == Drain(300, by_vllm=True)
    assert (found.nodes[0].job.argv, found.nodes[0].job.defaults) == (tuple(argv), {})
    assert of_command("localhost:1", [*argv, "-dp", "2"], Policy()).drain == Drain(300, False)


@pytest.mark.parametrize(
    ("keys", "drain", "flag"),
    [
        ([], Drain(60, by_vllm=True), "--shutdown-timeout=60"),
        (["SHUTDOWN_TIMEOUT=0"], Drain(0, by_vllm=True), "--shutdown-timeout"),
        (["TP=1", "DP=2"], Drain(60, by_vllm=False), None),
    ],
)
def test_a_profiles_vllm_drains_its_own_requests_where_it_can(keys, drain, flag):
    launch = launch_of(read_deployment(load_profile("simulator", ["MODEL=m", *keys])))
    found = of_launch(launch, Policy(), Workers("ssh", None, None))
    given = [word for word in found.nodes[0].job.argv if word.startswith("--shutdown")]
    assert (found.drain, given) == (drain, [flag] if flag else [])


def test_a_bad_url_shows_no_password():
    with pytest.raises(BadInputError, match="'http://host' is not a URL"):
        of_command("http://me:can/ary@host", ["true"], Policy())
