"""vLLM's own steps from arguments to a loaded model. Call these inside a rank of the zygote."""

from contextlib import contextmanager

DRAFTS = {
    "mtp": {"method": "mtp", "num_speculative_tokens": 2},
    "dspark": {"method": "dspark", "num_speculative_tokens": 5},
}


def engine_config(folder, tp, draft=None, **arguments):
    from vllm.engine.arg_utils import EngineArgs

    defaults = {
        "speculative_config": draft and dict(DRAFTS[draft]),
        "skip_tokenizer_init": True,
        "max_model_len": 2048,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 4,
    }
    args = EngineArgs(model=str(folder), tensor_parallel_size=tp, **defaults | arguments)
    return args.create_engine_config()


@contextmanager
def joined(rank, config):
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    with set_current_vllm_config(config):
        init_worker_distributed_environment(
            config, rank.number, rank.rendezvous, rank.number, "gloo"
        )
        yield config


def build(config, draft=False, device="cpu"):
    import torch
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    model_config = config.model_config
    if draft:
        model_config = config.speculative_config.draft_model_config
        config = config.speculative_config.apply_draft_overrides(config)
    with set_default_torch_dtype(model_config.dtype), torch.device(device):
        model = initialize_model(config, model_config=model_config)
    return model.to(device)  # vLLM names the platform's device for a few parameters


def load(config, model):
    """From the checkpoint's files, up to the point where a backend would repack the weights."""
    from vllm.model_executor.model_loader import get_model_loader

    get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model
