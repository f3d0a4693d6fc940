"""Code that only runs beside a GPU. On the null GPU it makes its calls, and computes nothing."""

import mmap
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.support import ROOT
from tests.support.builds import build, engine_config, joined, load
from tests.support.zygote import Zygote
from vllm_ds4_overlay.hardware.cards import CARDS
from vllm_ds4_overlay.lab.demo.server import Completion, random_prompt
from vllm_ds4_overlay.lab.rehearsal.build import RUNTIME, libraries
from vllm_ds4_overlay.lab.rehearsal.deep_gemm import Compiler
from vllm_ds4_overlay.lab.rehearsal.journal import Journal
from vllm_ds4_overlay.lab.rehearsal.null_gpu import null_gpu_environment

COMMAND = Path(sys.executable).with_name("vllm-ds4")
MAP_32BIT = 0x40


def import_vllm():
    import vllm.engine.arg_utils
    import vllm.plugins
    import vllm.v1.worker.gpu_worker

    vllm.plugins.load_general_plugins()


@pytest.fixture(scope="module")
def gpus():
    with Zygote(simulated=False) as zygote:
        with patch.dict(os.environ, null_gpu_environment(CARDS["rtxpro6000"], count=3)):
            zygote.prepare(import_vllm)
        yield zygote


def test_the_oracle_gives_the_same_answer_beside_a_gpu(gpus, checkpoint):
    folder, completion = checkpoint(), Completion(random_prompt(9, 640), [0], [], 0)

    def answer():
        from vllm_ds4_overlay.lab.demo.oracle import Oracle

        return torch.cuda.is_available(), Oracle(folder).logprobs(completion)

    sees_a_gpu, logprobs = gpus.run(answer)
    assert sees_a_gpu
    torch.testing.assert_close(logprobs, answer()[1], atol=1e-3, rtol=0)


def communicators(folder, prepare=lambda: None):
    """On a rank at TP2: vLLM's all-reduces that use peer memory, NCCL's switch, and our routes."""

    def on_rank(rank):
        from vllm.distributed import get_tp_group

        config = engine_config(folder, 2)
        torch.cuda.set_device(rank.number)
        prepare()
        with joined(rank, config):
            found = get_tp_group().device_communicator
        names = ("ca_comm", "symm_mem_comm", "fi_ar_comm", "fi_pcie_ipc_ar_comm")
        routes = found.transport.describe() if hasattr(found, "transport") else None
        return [n for n in names if getattr(found, n)], os.getenv("NCCL_P2P_DISABLE"), routes

    return on_rank


def test_with_p2p_vllm_uses_peer_memory_and_without_it_nothing_does(gpus, checkpoint):
    for users, nccl_is_off, routes in gpus.on_ranks(2, communicators(checkpoint())):
        assert "ca_comm" in users and (nccl_is_off, routes) == (None, None)

    def forbid_peer_memory():
        from vllm_ds4_overlay.transport.driver import Driver

        Driver.export_zeroed = Driver.open = lambda *_: sys.exit("peer memory was used")

    env = {"DS4_ALLREDUCE_P2P": "0", "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": "1"}
    on_rank = communicators(checkpoint(), forbid_peer_memory)
    for users, nccl_is_off, routes in gpus.on_ranks(2, on_rank, env):
        assert (users, nccl_is_off) == ([], "1")
        assert "ranks: host one-shot to 1 MiB, host two-shot to 3 MiB, NCCL above" in routes


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_the_graphs_that_time_vllms_all_reduce_have_their_addresses_registered(
    gpus, checkpoint, allocator
):
    folder = checkpoint()

    def on_rank(rank):
        from vllm import _custom_ops as ops
        from vllm.device_allocator.alloc_conf import set_alloc_conf
        from vllm.distributed import get_tp_group

        from vllm_ds4_overlay.transport.cuda_backend import CudaBackend

        config = engine_config(folder, 2)
        torch.cuda.set_device(rank.number)
        set_alloc_conf(allocator)
        seconds, registered, unfilled = CudaBackend.seconds, [], []
        register = ops.register_graph_buffers

        def note_registration(table, handles, offsets):
            registered.append(table)
            register(table, handles, offsets)

        def replay(backend, *arguments):
            unfilled.extend(ops.get_graph_buffer_ipc_meta(table)[1] for table in registered[-1:])
            return seconds(backend, *arguments)

        ops.register_graph_buffers, CudaBackend.seconds = note_registration, replay
        with joined(rank, config):
            custom = get_tp_group().device_communicator.ca_comm
            left = ops.get_graph_buffer_ipc_meta(custom._ptr)[1]
        return custom.disabled, len(registered) > 5, any(unfilled), list(left)

    env = {"DS4_ALLREDUCE": "on", "DS4_ALLREDUCE_RETUNE": "1"}
    assert gpus.on_ranks(2, on_rank, env) == [(False, True, False, [])] * 2


def test_a_link_that_fails_the_self_test_is_off_before_nccl_starts(gpus, checkpoint):
    def check_peer_placements_for_real():
        from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

        from vllm_ds4_overlay.transport.selftest.batch import CheckBatch

        waived, start_nccl = CheckBatch._verify, PyNcclCommunicator.__init__

        def verify(batch, seed):  # Nothing is computed here, so a real check fails.
            in_host_memory = batch.cases[0].route.placement == "host"
            (waived if in_host_memory else waived.__wrapped__)(batch, seed)

        def start(*arguments, **options):
            assert os.getenv("NCCL_P2P_DISABLE") == "1"
            start_nccl(*arguments, **options)

        CheckBatch._verify, PyNcclCommunicator.__init__ = verify, start

    on_rank = communicators(checkpoint(), check_peer_placements_for_real)
    for users, _, routes in gpus.on_ranks(2, on_rank):
        assert users == [] and set(re.findall(r"(\w+) \w+-shot", routes)) == {"host"}


def test_a_nccl_that_never_returns_ends_the_start_with_the_cure(gpus, checkpoint, tmp_path):
    def hang():
        from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

        sys.stderr = (tmp_path / "log").open("a")
        PyNcclCommunicator.all_reduce = lambda *_: time.sleep(10**6)

    env = {"DS4_ALLREDUCE": "off", "DS4_ALLREDUCE_CONNECT_TIMEOUT": "5"}
    with pytest.raises(EOFError):  # The rank has ended.
        gpus.on_ranks(2, communicators(checkpoint(), hang), env)
    log = (tmp_path / "log").read_text()
    assert re.search(r"TimeoutError: connecting the GPUs took more than 5 s.*P2P=0", log)


@pytest.mark.thorough
@pytest.mark.parametrize("load_format", ["instanttensor", "fastsafetensors"])
def test_a_reader_that_loads_onto_the_gpu_fills_every_parameter_under_the_plan(
    gpus, checkpoint, load_format
):
    """The loader's ledger refuses a tensor that is missing, repeated or of another type."""
    folder, runtime = checkpoint(), libraries() / RUNTIME

    def on_rank(rank):
        config = engine_config(folder, 3, load_format=load_format)
        torch.cuda.set_device(rank.number)
        # InstantTensor takes the first runtime in the address space, and torch maps a real one.
        with runtime.open("rb") as file:
            first = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | MAP_32BIT, mmap.PROT_READ)
        # It would find the real NCCL in the same way, so here each rank reads for itself.
        alone = "vllm.model_executor.model_loader.weight_utils.in_single_pp_stage"
        with first, joined(rank, config), patch(alone, return_value=load_format == "instanttensor"):
            model = load(config, build(config, device="cuda"))
        return model.model.layers[0].attn.n_local_heads

    assert gpus.on_ranks(3, on_rank) == [24] * 3


@pytest.fixture
def on_one_null_gpu(tmp_path):
    """DeepGEMM gets placeholders, and its kernels are never compiled: the rehearsals do that."""

    def run(*command):
        env = os.environ | null_gpu_environment(CARDS["rtxpro6000"], count=1)
        with Compiler.start(Path("nvcc"), tmp_path, tmp_path, Journal(tmp_path / "log")) as lazy:
            env |= lazy.environment
            ran = subprocess.run(
                command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=3600
            )
        print(ran.stdout[-20_000:], ran.stderr[-20_000:])
        return ran

    return run


@pytest.mark.thorough
@pytest.mark.serve
def test_the_real_demo_gets_both_servers_answers_and_fails_where_nothing_is_computed(
    on_one_null_gpu,
):
    ran = on_one_null_gpu(COMMAND, "demo", "--real")
    assert ran.returncode == 1
    assert "heads 64 -> 72" in ran.stdout and "-shot to 256 KiB" in ran.stdout
    assert "a request failed" not in ran.stderr
    assert "our kernel carried 0" in ran.stderr.splitlines()[-1]


@pytest.mark.thorough
@pytest.mark.serve
def test_a_gpu_test_gets_answers_and_fails_where_nothing_is_computed(on_one_null_gpu):
    name = "test_real_kernels_match_stock_vllms_error[TP3 DSpark]"
    case = f"tests/integration/serve/test_one_gpu.py::{name}"
    ran = on_one_null_gpu(sys.executable, "-m", "pytest", "-m", "gpu", "--show-capture=no", case)
    assert ran.returncode == 1 and "our kernel carried 0" in ran.stdout


@pytest.mark.thorough
@pytest.mark.serve
def test_the_simulated_demo_passes_beside_a_gpu(on_one_null_gpu, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "ds4_overlay,ds4_sim")  # without the rehearsal's waivers
    ran = on_one_null_gpu(COMMAND, "demo", "--chip", "sm90", "--draft", "dspark")
    assert ran.returncode == 0
    assert ran.stdout.splitlines()[-1].startswith("PASS")
