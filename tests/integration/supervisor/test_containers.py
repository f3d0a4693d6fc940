"""The container files. No Docker engine is needed: what they say is run in namespaces."""

import json
import os
import re
import shlex
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT
from tests.support.launch.commands import program, run
from tests.support.supervisor.harness import CLI, complete, free_port, living, until

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
ENTRYPOINT = json.loads(re.findall(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[0])
HEALTH_CHECK = json.loads(re.findall(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.M)[0])
OUR_ENV = dict(
    pair.split("=") for line in re.findall(r"^ENV (.*)", DOCKERFILE, re.M) for pair in line.split()
)
# Variables of vLLM's image and of CUDA's under it. None may be taken for a key.
BASE_ENV = dict.fromkeys(
    [
        "CUDA_VERSION",
        "NCCL_VERSION",
        "NVARCH",
        "NVIDIA_VISIBLE_DEVICES",
        "NV_CUDA_CUDART_VERSION",
        "UV_HTTP_TIMEOUT",
        "DEBIAN_FRONTEND",
        "CRIU_CUDA_PLUGIN_DIR",
        "TORCH_CUDA_ARCH_LIST",
        "VLLM_USAGE_SOURCE",
        "VLLM_BUILD_COMMIT",
        "VLLM_BUILD_PIPELINE",
        "VLLM_IMAGE_TAG",
        "VLLM_ENABLE_CUDA_COMPATIBILITY",
    ],
    "0",
)
PID_1 = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


def needs(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not on PATH")


def container_env(folder, **given):
    """The environment of compose's `server`, with its caches moved to a folder."""
    listed = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["server"]
    own = {k: given.get(k, "") if "${" in v else v for k, v in listed["environment"].items()}
    image = {name: value.replace("/root", str(folder)) for name, value in OUR_ENV.items()}
    return BASE_ENV | image | own | given


def start_container(service, *command, **given):
    if subprocess.run([*PID_1, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")
    assert ENTRYPOINT[:2] == ["vllm-ds4", "supervise"]
    service.program = [*PID_1, *service.program]
    service.env |= container_env(service.folder, PORT=str(service.port), **given)
    service.start(*ENTRYPOINT[2:], *command)
    (first,) = until(lambda: psutil.Process(service.process.pid).children())
    return first


def in_container(service, first, *command):
    """Does what `docker exec` does."""
    enter = ["nsenter", f"--target={first.pid}", "--pid", "--mount", CLI, *command[1:]]
    return subprocess.run(enter, env=service.env, capture_output=True, text=True)


def test_the_image_opens_a_published_port_only_with_a_key(tmp_path):
    def serve(*words, **env):
        return run("serve", "--from-env", "--dry-run", *words, **(BASE_ENV | OUR_ENV | env))

    assert "API_KEY is empty or not set" in serve(TP="3").stderr
    opened = serve(TP="3", API_KEY="s3cret-value")
    assert "--host 0.0.0.0" in opened.stdout and "warning" not in opened.stderr
    (tmp_path / "mine.env").write_text("HOST=127.0.0.1")
    assert "--host 127.0.0.1" in serve(tmp_path / "mine.env").stdout


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"DS4_SUPERVISE_STALL_TIMEOUT": "1"}, "--stall-timeout must be"),
        ({"DS4_SUPERVISE_MAX_RESTART": "1"}, "did you mean DS4_SUPERVISE_MAX_RESTARTS?"),
        ({"NODE1_SSH": "w", "DS4_SUPERVISE_REMOTE_CONTAINER": "--user"}, "not a container's name"),
    ],
)
def test_a_bad_option_in_the_environment_is_refused(env, said):
    done = run(*ENTRYPOINT[1:], "TP=2", "NODE0_ADDRESS=127.0.0.1", **env)
    assert done.returncode == 2 and said in done.stderr


@pytest.mark.thorough
@pytest.mark.serve
def test_the_entry_point_serves_as_pid_1_and_the_health_check_follows_it(service, checkpoint):
    keys = {"MODEL": str(checkpoint()), "API_KEY": "s3cret-value", "TP": "1"}
    first = start_container(service, "simulator", TMPDIR=str(service.folder), **keys)
    try:
        service.wait(lambda status: status["state"] == "starting")
        assert in_container(service, first, *HEALTH_CHECK).returncode == 1
        service.wait(lambda status: status["state"] == "ready")
        checked = in_container(service, first, *HEALTH_CHECK, "--json")
        assert checked.returncode == 0
        assert json.loads(checked.stdout)["services"][0]["supervisor"]["pid"] == 1
        outside = json.loads(service.cli("status", "--json").stdout)
        assert outside["healthy"] and outside["services"][0]["supervisor"]["pid"] == first.pid
        # Another container on the host's network hears this supervisor, and must leave it alone.
        elsewhere = subprocess.run([*PID_1, CLI, "stop"], env=service.env, capture_output=True)
        assert b"has stopped" not in elsewhere.stdout and service.status()["state"] == "ready"
        url, body = f"{service.url}/v1/completions", {"prompt": [5, 6], "max_tokens": 2}
        with httpx.Client(trust_env=False, timeout=180) as client:
            assert client.post(url, json=body).status_code == 401
            key = {"Authorization": "Bearer s3cret-value"}
            assert client.post(url, json=body, headers=key).json()["choices"]
        tree = service.tree()
    finally:
        first.terminate()
    assert service.exit_status() == 0 and not living(tree)
    assert "s3cret-value" not in service.output() and "warning: " not in service.output()


def test_a_worker_runs_in_a_container_that_may_start_late(service):
    """`ssh` and `docker` are scripts here, which run the command that they are given."""
    service.use_stand_in_as_vllm()
    up = service.folder / "container-is-up"
    program(service.folder, "ssh", 'for last; do :; done; exec sh -c "$last"')
    docker = '[ "$1 $2 $3" = "exec --interactive ds4-worker" ] || exit 9\n'
    docker += f'[ -e {up} ] || {{ echo "container $3 is not running" >&2; exit 1; }}\n'
    program(service.folder, "docker", docker + 'shift 3; exec "$@"')
    service.env["PATH"] = f"{service.folder}/bin:{service.env['PATH']}"
    keys = {"TP": "2", "MODEL": "tiny", "PORT": str(service.port), "MASTER_PORT": str(free_port())}
    keys |= {"NODE0_ADDRESS": "127.0.0.1", "NODE1_SSH": "worker", "DS4_SIM": "sm120"}
    service.start(
        "--from-env", "--skip-checks", DS4_SUPERVISE_REMOTE_CONTAINER="ds4-worker", **keys
    )
    service.wait(lambda status: "ds4-worker is not running" in status["detail"])
    up.touch()
    service.ready()
    until(lambda: "start worker" in service.events())
    assert service.stop() == 0 and service.events()[2:] == ["stop head", "stop worker"]


@pytest.mark.thorough
@pytest.mark.serve
def test_two_containers_serve_one_model_and_restart_together(service, sshd, checkpoint):
    """sshd and vLLM are real. `docker exec` enters the worker's namespaces with its environment."""
    head = yaml.safe_load((ROOT / "compose.nodes.yaml").read_text())["services"]["head"]
    keys = head["environment"] | {"DS4_SUPERVISE_SSH": sshd.ssh, "TMPDIR": str(service.folder)}
    keys |= {"MODEL": str(checkpoint()), "TP": "2", "MASTER_PORT": str(free_port())}
    keys |= {"NODE1_SSH": "worker", "NODE1_ADDRESS": "127.0.0.1"}
    first = start_container(service, "simulator", **keys)
    own = container_env(sshd.folder, PATH=f"{Path(CLI).parent}:{os.defpath}")
    # A shell that waits adopts orphans, as Docker's init does.
    container = subprocess.Popen([*PID_1, "sh", "-c", "sleep infinity; exit"])
    try:
        (init,) = until(lambda: psutil.Process(container.pid).children())
        space = f"/proc/{init.pid}/ns/pid"
        enter = ["nsenter", f"--target={init.pid}", "--pid", "--mount", "env"]
        enter += [f"{name}={value}" for name, value in own.items()]
        program(sshd.folder, "docker", f'shift 3; exec {shlex.join(enter)} "$@"')
        sshd.start()
        service.ready(ranks=2)
        assert complete(service, 4, tokens=2) == 2

        def in_worker():
            ours = psutil.Process(sshd.process.pid).children(recursive=True)
            return [p for p in ours if Path(f"/proc/{p.pid}/ns/pid").samefile(space)]

        old = in_worker()
        (rank,) = (process for process in old if "Worker" in process.name())
        rank.kill()
        service.ready(1, ranks=2)
        assert complete(service, 4, tokens=2) == 2 and not living([rank])
        new = in_worker()
        first.terminate()
        assert service.exit_status() == 0
        until(lambda: not living([*old, *new]))
        assert [process.name() for process in init.children()] == ["sleep"]
    finally:
        container.kill()
        container.wait()
        for process in living([first]):
            process.terminate()


def test_vllms_own_requirements_bring_all_of_ours():
    """The Dockerfile installs with --no-deps. The official image adds accelerate itself."""

    def required(name, extras=()):
        for needed in map(Requirement, metadata.requires(name) or ()):
            wanted = ({"extra": extra} for extra in ("", *extras))
            if not needed.marker or any(map(needed.marker.evaluate, wanted)):
                yield canonicalize_name(needed.name), frozenset(needed.extras)

    brought, new = set(), {("vllm", frozenset())}
    while new:
        brought |= new
        new = {needed for package in new for needed in required(*package)} - brought
    assert dict(required("vllm-ds4-overlay")).keys() - dict(brought).keys() <= {"accelerate"}


@pytest.mark.external
@needs("docker-compose")
def test_compose_reads_the_files_and_keeps_text_as_text(tmp_path):
    text = "a b: $(c) 'd' #e"

    def services(name):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "API_KEY": text, "PROFILE": text}
        command = ["docker-compose", "-f", ROOT / name, "--env-file", os.devnull, "--profile", "*"]
        printed = subprocess.check_output(
            [*command, "config", "--format", "json"], env=env | {"MODELS": f"/{text}"}, text=True
        )
        return json.loads(printed.replace("$$", "$"))["services"]

    nodes = services("compose.nodes.yaml")
    for one in (services("compose.yaml")["server"], nodes["head"], nodes["worker"]):
        assert (one["ipc"], one["environment"]["API_KEY"]) == ("host", text)
        mounts = {volume["target"]: volume["source"] for volume in one["volumes"]}
        assert mounts["/here"] == str(ROOT)
        assert (mounts["/models"], mounts["/root/.cache"]) == (f"/{text}", "kernels")
    assert nodes["head"]["command"] == [text]
    named = nodes["head"]["environment"]["DS4_SUPERVISE_REMOTE_CONTAINER"]
    assert named == nodes["worker"]["container_name"]


@pytest.mark.external
@needs("hadolint")
def test_the_dockerfile_passes_a_linter():
    linted = subprocess.run(["hadolint", ROOT / "Dockerfile"], capture_output=True)
    assert (linted.returncode, linted.stdout.strip()) == (0, b"")
