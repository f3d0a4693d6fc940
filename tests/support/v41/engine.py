"""vLLM's whole engine in a process of the zygote, whose ranks inherit what a test has planted."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support.builds import DRAFTS
from vllm_ds4_overlay.lab.demo.server import ONLY_THE_SIMULATOR, Completion

PROBE = {"worker_extension_cls": "tests.support.draft_probe.DraftProbe"}


@dataclass
class Run:
    completions: list[Completion]
    draft_logits: torch.Tensor | None
    is_planned: bool

    @property
    def logprobs(self):
        steps = [step for completion in self.completions for step in completion.logprobs]
        return torch.tensor([[step[token] for token in sorted(step)] for step in steps])


def worst_rms(one, other):
    return (one - other).square().mean(-1).sqrt().nan_to_num(torch.inf).max().item()


def generate(zygote, folder, tp, prompts, tokens, chip="sm120", draft=False, plant=None, **options):
    """One request at a time. At TP1 the plugin is not loaded at all.

    Each request may only choose one token, so that a near tie cannot part two runs. The
    log-probabilities are those from before that choice.
    """

    def in_engine():
        from vllm import LLM, SamplingParams

        if plant:
            plant()
        drafting = {"speculative_config": dict(DRAFTS["dspark"]), **PROBE} if draft else {}
        sizes = {"max_model_len": 512, "max_num_batched_tokens": 64, "max_num_seqs": 1}
        engine = LLM(
            str(folder),
            tensor_parallel_size=tp,
            max_logprobs=-1,
            async_scheduling=False,
            **sizes | drafting | options,
        )
        try:
            greedy = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": -1}
            answers = [
                engine.generate(prompt, SamplingParams(allowed_token_ids=[300 + n], **greedy))[0]
                for n, prompt in enumerate(prompts)
            ]
            config = engine.llm_engine.vllm_config.model_config.hf_config
            return list(map(_completion, answers)), hasattr(config, "ds4_overlay")
        finally:
            engine.llm_engine.engine_core.shutdown()

    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "logits")
        env = {"DS4_SIM": chip, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "DRAFT_LOGITS": str(saved)}
        completions, is_planned = zygote.run(
            in_engine, env | (ONLY_THE_SIMULATOR if tp == 1 else {})
        )
        return Run(completions, torch.cat(torch.load(saved)) if draft else None, is_planned)


def _completion(answer):
    (output,) = answer.outputs
    steps = [{token: one.logprob for token, one in step.items()} for step in output.logprobs]
    return Completion(answer.prompt_token_ids, list(output.token_ids), steps, 0)
