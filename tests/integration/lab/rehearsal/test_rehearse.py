"""`vllm-ds4 rehearse`, as a user runs it."""

import json
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.support.launch.commands import COMMAND, call, environment
from tests.support.rehearsal.commands import rehearse, smallest_decode
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.hardware.cards import CARDS
from vllm_ds4_overlay.lab.rehearsal.commands import commands, on_this_host, write_stand_in
from vllm_ds4_overlay.launch.command import read_deployment
from vllm_ds4_overlay.launch.profile import load_profile

PROFILE = "3x-rtxpro6000-dspark"
SMALL = ("MAX_NUM_SEQS=2", "GRAPH=12")


@pytest.fixture(scope="module")
def shipped():
    return rehearse(PROFILE, VLLM_LOGGING_LEVEL="WARNING")


@pytest.mark.serve
def test_the_shipped_three_gpu_profile_starts_on_real_sm120_code(shipped):
    assert (shipped["error"], shipped["unknown_calls"], shipped["computed"]) == (None, [], False)
    assert "rotated (768/640/640), because b12x A16" in shipped["plan"][1]
    assert shipped["kv_tokens"] > 1 << 20
    assert max(step["tokens"] for step in shipped["steps"]) == 8192
    assert max(step["requests"] for step in shipped["steps"]) == 64


@pytest.mark.serve
def test_its_decode_steps_are_graphs_whose_every_all_reduce_is_ours(shipped):
    step = smallest_decode(shipped)
    assert (step["tokens"], step["graphs"]) == (6, 2)
    # One for the embedding and two for each layer, in the target and in the draft.
    assert (step["our_all_reduces"], step["nccl_all_reduces"]) == (1 + 2 * 4 + 1 + 2 * 3, 0)


@pytest.mark.serve
def test_no_kernel_is_compiled_twice(shipped):
    if not shipped["compiled"]:
        pytest.skip("needs cold caches, as on a new machine")
    assert len(shipped["compiled"]) == len(set(shipped["compiled"]))


def planted(tmp_path, code):
    """Variables that run `code` in vLLM's processes, as one more plugin."""
    (tmp_path / "plant.py").write_text(f"def register():\n    {'; '.join(code)}\n")
    (info := tmp_path / "plant-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plant\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nplant = plant:register\n")
    return {"PYTHONPATH": str(tmp_path)}


CRASHES = {
    "t.dim() == N": [
        "import vllm.model_executor.kernels.linear as linear",
        "linear._get_linear_backend = lambda **_: 'b12x'",
    ],
    "intermediate_cache2 has": [
        "from vllm_ds4_overlay.hardware import backends as b",
        "b._MOE[b.B12X_A16.lower()] = b.MoeBackend('b12x A16', alignment=32)",
    ],
}


@pytest.mark.thorough
@pytest.mark.parametrize("error", CRASHES)
def test_each_crash_of_0_1_0_is_found_when_it_is_put_back(tmp_path, error):
    report = rehearse(PROFILE, *SMALL, **planted(tmp_path, CRASHES[error]))
    assert not report["starts"] and error in report["error"]
    assert report["cause"].startswith("raised in ")


@pytest.mark.thorough
def test_a_collective_that_one_rank_makes_with_another_size_is_found(tmp_path):
    code = [
        "from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary as L",
        "import torch.distributed as d",
        "f = L.ncclAllGather",
        "L.ncclAllGather = lambda s, a, b, n, *r: f(s, a, b, n + (d.get_rank() == 2), *r)",
    ]
    report = rehearse(PROFILE, *SMALL, **planted(tmp_path, code))
    assert "different collective calls" in report["error"]


@pytest.mark.serve
def test_a_model_that_is_too_large_runs_out_of_memory():
    report = rehearse(PROFILE, "MODEL=flash-0731", "BACKEND=", gpu="rtx5090", layers=None)
    assert not report["starts"] and "out of memory" in report["error"]
    assert report["phase"].startswith("Building the model")


@pytest.mark.serve
def test_ctrl_c_leaves_no_process_file_or_shared_memory(scratch):
    command = psutil.Popen(
        [COMMAND, "rehearse", PROFILE, "--gpu", "rtxpro6000", "--layers", "4"],
        env=environment(TMPDIR=str(scratch)),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not any("Worker_TP" in child.name() for child in command.children(recursive=True)):
        assert command.poll() is None
        time.sleep(0.1)
    tree = command.children(recursive=True)
    shared = {m.path for p in tree for m in p.memory_maps() if m.path.startswith("/dev/shm/")}
    listening = [c.laddr.ip for p in tree for c in p.net_connections() if c.status == "LISTEN"]
    command.send_signal(signal.SIGINT)
    assert "Traceback" not in command.communicate()[1]
    assert command.returncode == 130
    assert [p for p in psutil.wait_procs(tree, 5)[1] if p.status() != psutil.STATUS_ZOMBIE] == []
    assert shared and [path for path in shared if Path(path).exists()] == []
    assert set(listening) == {"127.0.0.1"}
    assert list(scratch.iterdir()) == []


@pytest.mark.serve
def test_offloaded_weights_take_no_ram_and_a_killed_worker_is_named_with_its_signal():
    words = [PROFILE, *SMALL, "--gpu", "rtxpro6000", "--layers", "4", "--json"]
    command = psutil.Popen(
        [COMMAND, "rehearse", *words, "--", "--cpu-offload-gb", "3"],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert any("first forward pass" in line for line in command.stderr), command.communicate()
    [worker] = [p for p in command.children(recursive=True) if "Worker_TP1" in p.name()]
    resident = worker.memory_info().rss
    worker.kill()
    report = json.loads(command.communicate()[0])
    assert resident < 3 * GIB
    assert report["error"] == "VllmWorker-1 was killed by signal 9 (SIGKILL)"
    assert "RAM" in report["cause"] and command.returncode == 1


def test_a_launch_keeps_its_settings_but_no_host_device_or_secret(tmp_path):
    keys = ["HOST=0.0.0.0", "API_KEY=hunter2", "NODE1_GPUS=3", "LAYOUT=padded", "NUMA_NODES=1"]
    flags = ["--port", "80", "--seed", "7", "--load-format", "fastsafetensors"]
    deployment = read_deployment(load_profile("3x-spark-ring", keys), flags)
    write_stand_in(tmp_path / "model", deployment, 4)
    nodes = commands(on_this_host(deployment, CARDS["spark"], tmp_path / "model"), CARDS["spark"])
    assert len(nodes) == 3
    for node in nodes:
        line, everything = " ".join(node.argv), json.dumps([node.argv, node.env])
        assert "--seed 7" in line and "--master-addr 127.0.0.1" in line and "format dummy" in line
        assert node.env["DS4_LAYOUT"] == "padded" and "CUDA_VISIBLE_DEVICES" not in node.env
        assert [gone for gone in ("192.168.1.1", "hunter2", "enP7s7") if gone in everything] == []
    assert "--host 127.0.0.1" in " ".join(nodes[0].argv) and "80" not in nodes[0].argv


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (f"{PROFILE} --gpu rtx6000", "not a known card; use one of rtxpro6000"),
        (f"{PROFILE} --gpu h100 --layers 2", "--layers must be 3 to 43"),
        (f"{PROFILE} --gpu h100 MODEL=someone/else", "downloads nothing"),
        (f"{PROFILE} --gpu h100 MAX_BATCHED=lots", "MAX_BATCHED cannot be"),
        (f"{PROFILE} --gpu rtxpro6000 --log /absent/log", "--log cannot write /absent/log"),
        ("simulator --gpu h100 MODEL=flash", "add DS4_SIM="),
    ],
)
def test_bad_input_is_refused_before_anything_starts(words, said):
    done = call("rehearse", "--json", *words.split())
    assert (done.status, done.out) == (2, "") and said in done.err
