"""A vLLM worker extension with a fault that sharding could cause, switched on by a file."""

import os
from pathlib import Path


class BiasedDraft:
    """While the file exists, the draft's saved logits are a shard off and summed over ranks."""

    def init_worker_extension(self):
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler

        sample, switch = rejection_sampler.rejection_sample, Path(os.environ["BIAS_SWITCH"])

        def biased_sample(target_logits, draft, *arguments, **options):
            if switch.exists():
                draft.values.copy_(3 * draft.values.roll(256, -1))
            return sample(target_logits, draft, *arguments, **options)

        rejection_sampler.rejection_sample = biased_sample
