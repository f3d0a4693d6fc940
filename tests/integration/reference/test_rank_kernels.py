"""Each rank's share goes through the kernels in turn, on one device; the sum must be the whole.

`pytest -m gpu` runs these on a real GPU. The same bodies always run under the simulator.
"""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.gpu_checks.shared import Shared, chip, marlin_or_humming
from tests.support.builds import engine_config, joined
from tests.support.zygote import Zygote
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.checkpoint.slicing import load_shard
from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
from vllm_ds4_overlay.lab.demo import one_gpu
from vllm_ds4_overlay.lab.demo.server import Completion, random_prompt
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.decoder.model import GROUPS
from vllm_ds4_overlay.sharding.plan import HEADS, ExpertLayout, Parallelism, ShardPlan

LAYER = 3  # it has a compressor, an indexer and learned routing
PREFILLED, DECODED = 37, 4


class Bench:
    """One layer of a checkpoint, with what transformers gives for its attention and its experts."""

    def __init__(self, zygote, device, folder):
        from vllm_ds4_overlay.lab.demo.oracle import Oracle

        self.zygote, self.device, self.folder = zygote, device, folder
        self.config = json.loads((folder / "config.json").read_text())
        self.geometry = read_model(self.config)
        self.stored = load_file(folder / "model.safetensors")
        self.calls, oracle = {}, Oracle(folder)
        layer = oracle.model.model.layers[LAYER]
        for name, module in (("attn", layer.self_attn), ("experts", layer.mlp.experts)):
            module.register_forward_hook(partial(self._record, name), with_kwargs=True)
        oracle.logprobs(Completion(random_prompt(PREFILLED + DECODED, 640), [0], [], 0))

    def _record(self, name, module, inputs, named, output):
        hidden = inputs[0] if inputs else named["hidden_states"]
        output = output[0] if isinstance(output, tuple) else output
        self.calls[name] = hidden.squeeze(0).bfloat16(), output.squeeze(0)

    def share(self, plan, rank, part):
        """A rank's tensors of one part of the layer, by their names within the layer."""
        tensors, prefix = {}, f"layers.{LAYER}."
        for spec in self.geometry.target_tensors:
            for name in spec.names() if spec.name.startswith(prefix + part) else ():
                tensor = whole = self.stored[name]
                if spec.split:
                    tensor = whole.new_empty(spec.allocated_shape(plan, rank))
                    load_shard(tensor, whole, spec, spec.stored_shard(plan, rank))
                tensors[name.removeprefix(prefix)] = tensor.clone()
        return tensors


def on_gpu(*values):
    return pytest.param("gpu", *values, marks=pytest.mark.gpu(ranks=1))


@pytest.fixture(scope="module")
def bench(request, checkpoint, tmp_path_factory):
    if request.param == "simulated":
        yield Bench(request.getfixturevalue("zygote"), "cpu", checkpoint())
        return
    folder = Shared(tmp_path_factory).checkpoint(Draft.MTP)
    with Zygote(simulated=False) as zygote:
        yield Bench(zygote, "cuda", folder)


def assert_sums_to_the_whole(parts, whole):
    """Each token's rms: kernels round caches and activations to FP8; the reference does not."""

    def worst(total):
        return (total - whole).square().mean(-1).sqrt().max().item()

    print(f"rms error {worst(sum(parts)):.4f}, without rank 0 {worst(sum(parts[1:])):.4f}")
    assert worst(sum(parts)) < 0.03 < worst(sum(parts[1:]))


@pytest.mark.parametrize("tp", [3, 7], ids=["24 heads in three groups", "ranks with no real head"])
@pytest.mark.parametrize("bench", ["simulated", on_gpu()], indirect=True)
def test_attention(bench, tp, tmp_path):
    """Rank r's share becomes layer r of a one-GPU model, and every layer gets the same input."""
    plan, (hidden, whole) = (
        ShardPlan(bench.geometry.dimensions, Parallelism(tp)),
        bench.calls["attn"],
    )
    local = {
        "num_attention_heads": plan.shard(HEADS, 0).allocated,
        "o_groups": plan.shard(GROUPS, 0).allocated,
        "num_hidden_layers": tp,
        "compress_ratios": [4] * tp,
        "moe_intermediate_size": 256,
    }
    write_checkpoint(tmp_path, bench.config | local)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    for rank in range(tp):
        tensors |= {f"layers.{rank}.{n}": t for n, t in bench.share(plan, rank, "attn.").items()}
    save_file(tensors, tmp_path / "model.safetensors")

    def run():
        from vllm import LLM, SamplingParams

        outputs = torch.zeros(tp, *whole.shape)

        def feed(module, inputs):
            positions, _, *rest = inputs
            return positions, hidden.to(positions.device)[positions], *rest

        def keep(rank, module, inputs, output):
            outputs[rank, inputs[0].cpu()] = output.float().cpu()

        def attach(model):
            for rank, layer in enumerate(model.model.layers):
                layer.attn.register_forward_pre_hook(feed)
                layer.attn.register_forward_hook(partial(keep, rank))

        llm = LLM(
            str(tmp_path),
            enforce_eager=True,
            max_num_seqs=1,
            max_num_batched_tokens=256,
            kv_cache_memory_bytes=1 << 28,
            gpu_memory_utilization=one_gpu.GPU_SHARE,
            kernel_config=one_gpu.KERNEL_CONFIG,
        )
        llm.apply_model(attach)
        sampling = SamplingParams(max_tokens=DECODED + 1, temperature=0, ignore_eos=True)
        llm.generate({"prompt_token_ids": [9] * PREFILLED}, sampling)
        return outputs

    parts = bench.zygote.run(run, {**one_gpu.ENV, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    assert_sums_to_the_whole(list(parts), whole)


B12X = ("b12x A8", "b12x A16")


@pytest.mark.parametrize(
    ("bench", "backend"),
    [
        *(("simulated", backend) for backend in ("auto", "b12x A16")),
        # The simulator gives these two the same widths and arithmetic as `auto`.
        *(pytest.param("simulated", b, marks=pytest.mark.thorough) for b in ("marlin", "b12x A8")),
        *map(on_gpu, ("auto", marlin_or_humming(), *(B12X if chip() == 12 else ()))),
    ],
    indirect=["bench"],
    scope="module",
)
def test_experts_at_every_width(bench, backend, tmp_path):
    layouts = [ExpertLayout(rotated=True)]
    layouts += [ExpertLayout()] if backend in ("auto", "b12x A8") else []
    (hidden, whole), folder, device = bench.calls["experts"], bench.folder, bench.device
    plans = [
        ShardPlan(bench.geometry.dimensions, Parallelism(tp), x)
        for x in layouts
        for tp in (3, 5, 6, 7)
    ]
    for plan in plans:
        files = [tmp_path / f"rank{rank}" for rank in range(plan.parallel.tp)]
        for rank, file in enumerate(files):
            save_file(
                bench.share(plan, rank, "ffn.experts.") | bench.share(plan, rank, "ffn.gate."), file
            )

        def on_rank(rank, files=files):
            with joined(rank, engine_config(folder, 1, moe_backend=backend.split()[0])) as config:
                return run_experts(config, map(load_file, files), hidden.to(device))

        env = {"VLLM_B12X_MOE_FP4_FORCE_A16": str(int("A16" in backend))}
        assert_sums_to_the_whole(bench.zygote.on_ranks(1, on_rank, env)[0], whole)


def run_experts(config, shares, hidden):
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader.utils import process_weights_after_loading
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4MoE
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(hidden.device)
    outputs = []
    for rank, share in enumerate(shares):
        width = len(share["ffn.experts.0.w1.weight"])
        vars(config.model_config.hf_config).update(
            moe_intermediate_size=width, n_shared_experts=None
        )
        with set_default_torch_dtype(torch.bfloat16), hidden.device:
            moe = DeepseekV4MoE(config, f"model.layers.{rank}.ffn", num_hash_layers=0)
        moe.gate.weight.data.copy_(share.pop("ffn.gate.weight"))
        moe.gate.e_score_correction_bias.data.copy_(share.pop("ffn.gate.bias"))
        renamed = {name[12:].replace(".scale", ".weight_scale"): t for name, t in share.items()}
        assert len(set(moe.experts.load_weights(renamed.items()))) == 4
        process_weights_after_loading(moe, config.model_config, hidden.device)
        with set_forward_context(None, config, num_tokens=len(hidden)), torch.inference_mode():
            outputs.append(moe(hidden.clone()).float().cpu())
    return outputs
