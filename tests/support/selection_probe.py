"""A vLLM worker extension that records the keys which the Ampere path's attention is given."""

import json
import os


class SelectionProbe:
    def init_worker_extension(self):
        from vllm.forward_context import get_forward_context
        from vllm.model_executor.models.utils import extract_layer_index

        from vllm_ds4_overlay.plugin.deepseek_v4.ampere.attention import AmpereAttention

        attend = AmpereAttention.forward_mqa

        def recording(layer, q, kv, positions, output):
            if layer.indexer is not None and get_forward_context().attn_metadata:
                keys = layer.topk_indices_buffer[: len(positions)]
                with open(os.environ["SELECTED_KEYS"], "a") as file:  # noqa: PTH123
                    record = [extract_layer_index(layer.prefix), positions.tolist(), keys.tolist()]
                    file.write(json.dumps(record) + "\n")
            attend(layer, q, kv, positions, output)

        if self.rank % self.vllm_config.parallel_config.tensor_parallel_size == 0:
            AmpereAttention.forward_mqa = recording
