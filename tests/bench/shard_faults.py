"""A worker extension that spoils a running server's shards, and mends them."""

import gc

import torch


class ShardFaults:
    @torch.inference_mode()
    def plant(self, fault):
        from vllm_ds4_overlay.sim.kernels.experts import SimExperts

        self._saved = []
        if fault == "sinks":  # shifted by one output group
            for name, sinks in self.get_model().named_parameters():
                if name.endswith("attn_sink"):
                    self._spoil(sinks.data[:24], sinks.data[:24].roll(8))
        elif self.rank == 1:  # one block of 128 columns is lost, of the experts' 2048
            for experts in gc.get_objects():  # the simulator keeps them unpacked, off the model
                if type(experts) is SimExperts:
                    self._spoil(experts._down[..., :128], 0)
        return len(self._saved)

    def _spoil(self, tensor, values):
        self._saved.append((tensor, tensor.clone()))
        tensor[...] = values

    @torch.inference_mode()
    def mend(self):
        for tensor, values in self._saved:
            tensor[...] = values
