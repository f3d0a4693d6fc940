"""A worker extension that spoils a running server's shards, and mends them."""

import gc

import torch


class ShardFaults:
    @torch.inference_mode()
    def plant(self):
        """Rank 1 loses one block of 128 columns, of the routed experts' 2048."""
        from vllm_ds4_overlay.lab.sim.kernels.experts import SimExperts

        # The simulator keeps the experts unpacked, outside the model's parameters.
        layers = [found for found in gc.get_objects() if type(found) is SimExperts]
        blocks = [layer._down[..., :128] for layer in layers if self.rank == 1]
        self._saved = [(block, block.clone()) for block in blocks]
        for block in blocks:
            block.zero_()
        return len(blocks)

    @torch.inference_mode()
    def mend(self):
        for block, values in self._saved:
            block.copy_(values)
