"""Refuses, before a start, what the start would refuse or crash on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.checkpoint.source import offline_config
from vllm_ds4_overlay.estimate.footprint import shard_plan
from vllm_ds4_overlay.hardware.cards import dotted
from vllm_ds4_overlay.hardware.gpus import visible_gpus
from vllm_ds4_overlay.launch.deployment import Deployment
from vllm_ds4_overlay.launch.flags import is_vllm_serve, options_in
from vllm_ds4_overlay.launch.options import node_options
from vllm_ds4_overlay.models import ARCHITECTURES, find_architecture
from vllm_ds4_overlay.policy.refusals import check_request
from vllm_ds4_overlay.policy.request import LaunchRequest, has_fp8_dense_layers
from vllm_ds4_overlay.policy.toolchain import gpu_problems

_DTYPE_KEYS = ("dtype", "torch_dtype")


def request_of(deployment: Deployment) -> LaunchRequest:
    """What this node's command asks of vLLM."""
    config, options = deployment.config or {}, node_options(deployment, deployment.here.node_rank)
    draft, chip = deployment.own_draft, deployment.named_chip
    request = LaunchRequest(config, deployment.parallel, deployment.env, draft, chip=chip)
    # vLLM's `auto` is bfloat16, unless config.json says float16 and no override names a dtype.
    overridden = any(key in options.get("--hf-overrides", ()) for key in _DTYPE_KEYS)
    is_half = "float16" in map(config.get, _DTYPE_KEYS) and not overridden
    if (request := request.filled("flag", options)).dtype == "auto":
        return replace(request, dtype="float16" if is_half else "bfloat16")
    return request


def check_deployment(deployment: Deployment) -> None:
    """Refuses what vLLM would refuse too, but only after it has started."""
    profile, s, model = deployment.profile, deployment.here, deployment.model
    if s.model is None and deployment.simulated:
        raise profile.error("the simulator needs MODEL=DIR; make one with `vllm-ds4 tiny DIR`")
    if s.max_batched and (s.max_num_seqs or 0) > s.max_batched:
        fault = "a batch must have a token for each sequence; raise MAX_BATCHED"
        raise profile.error(fault, "max_num_seqs", "max_batched")
    length = s.max_model_len or (
        0 if deployment.has_flag("--max-model-len") or not model else model.max_position_embeddings
    )
    if deployment.has_flag("--no-enable-chunked-prefill") and length > (s.max_batched or length):
        fault = "without chunked prefill, a batch must hold the longest prompt; raise MAX_BATCHED"
        raise profile.error(fault, "max_model_len", "max_batched")
    if deployment.cluster.nodes > 1 and s.port == s.master_port:
        raise profile.error("PORT and MASTER_PORT must differ", "port", "master_port")
    if deployment.config is not None:
        try:
            check_request(request_of(deployment))
        except BadInputError as error:
            raise profile.error(str(error), *_keys_behind(deployment, str(error))) from None
    if model is None:
        return
    too_long = (s.max_model_len or 0) > model.max_position_embeddings
    if too_long and deployment.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        fault = f"the model takes at most {model.max_position_embeddings} tokens"
        raise profile.error(fault, "max_model_len")
    if deployment.parallel.expert_parallel:
        return  # ranks hold whole experts, so there is no layout
    try:
        for backend in {None, deployment.draft and deployment.sharding.draft_backend}:
            shard_plan(model, deployment.sharding, backend)
    except BadInputError as error:
        raise profile.error(str(error), "tp", "layout", "backend", "mode") from None


def _keys_behind(deployment: Deployment, fault: str) -> list[str]:
    """The keys that a refusal is about: it names their flag, their variable or their value."""
    entries = {name: entry for (_, name), entry in deployment.profile.entries.items()}
    backends = [name for name in entries if name.endswith("moe_backend")]
    chip = deployment.named_chip
    return [
        *(["backend", "card_chip"] if chip and f"compute {dotted(chip)}" in fault else []),
        *(name for name in backends if f" {entries[name].value} " in fault),
        *(name for name in entries if name.isupper() and name in fault),
    ]


def command_problems(env: Mapping[str, str], argv: Sequence[str]) -> list[str]:
    """Why a user's own command would crash on this host. Empty unless it serves a model of ours."""
    if not is_vllm_serve(argv) or Variable.SIM.text(env):
        return []
    options, names_model = options_in(argv), len(argv) > 2 and not argv[2].startswith("-")
    try:
        config = offline_config(argv[2], options.get("--revision")) if names_model else None
        gpus = visible_gpus(env)
    except Ds4Error:
        return []  # vLLM says what is wrong with a checkpoint, and its workers check their own GPUs
    parsers = [one.PARSER for one in ARCHITECTURES]
    is_ours = find_architecture(config) if config else options.get("--tokenizer-mode") in parsers
    if not (is_ours and gpus):
        return []
    fp8 = config is None or has_fp8_dense_layers(config)
    return [str(problem) for problem in gpu_problems(env, gpus, options, fp8)]
