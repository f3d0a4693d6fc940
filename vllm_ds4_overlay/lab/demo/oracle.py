"""transformers' DeepSeek V4 in FP32 on one rank: it shares no code with vLLM or with the plan."""

from pathlib import Path

import torch
import transformers

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.lab.demo.server import Completion

# Rounding to bf16 and to the FP8 cache costs up to about 0.06 on the tiny checkpoint.
TOLERANCE = 0.07


class Oracle:
    def __init__(self, checkpoint: Path) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(checkpoint)
        if quantization := getattr(config, "quantization_config", None):
            quantization["dequantize"] = True  # Beside a GPU, transformers would keep FP8.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise Ds4Error(f"transformers found no {sorted(report['missing_keys'])[0]}")
        self.model = model.float()

    @torch.no_grad()
    def logprobs(self, completion: Completion) -> torch.Tensor:
        """For each step, given the tokens that the server chose before it."""
        tokens = torch.tensor([completion.prompt + completion.tokens[:-1]])
        logits = self.model(tokens, use_cache=False).logits[0, len(completion.prompt) - 1 :]
        return logits.log_softmax(-1)

    def errors(self, completion: Completion) -> list[float]:
        steps = self.logprobs(completion).tolist()
        return completion.errors([dict(enumerate(step)) for step in steps])
