"""What is allowed in a launch, but probably not meant."""

import os
from collections.abc import Iterator, Mapping

from vllm_ds4_overlay.base.values import did_you_mean, guess
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.p2p import p2p_objection
from vllm_ds4_overlay.launch import keys
from vllm_ds4_overlay.launch.deployment import Deployment
from vllm_ds4_overlay.launch.environment import looks_like_key
from vllm_ds4_overlay.launch.memory import misfit
from vllm_ds4_overlay.launch.vllm_options import flag_of_key, is_current, table
from vllm_ds4_overlay.launch.written_profile import EXAMPLE_NETWORK
from vllm_ds4_overlay.policy.all_reduce import missed_decoding, wants_our_all_reduce
from vllm_ds4_overlay.transport.settings import AllReduceSettings

_MOST_SEQS_BY_DEFAULT = 1024  # vLLM's choice on large GPUs
# Switches of the forks that served V4 first.
_INSTEAD_OF = {
    "VLLM_USE_B12X_MOE": "MOE_BACKEND=b12x",
    "VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8_CUTLASS": "MOE_BACKEND=flashinfer_cutlass",
    "VLLM_ENABLE_PCIE_ALLREDUCE": "PCIE_ALLREDUCE",
    "VLLM_PCIE_ALLREDUCE_BACKEND": "PCIE_ALLREDUCE",
    "VLLM_PCIE_ONESHOT_ALLREDUCE_MAX_SIZE": "PCIE_ONESHOT_MAX_SIZE",
    "VLLM_DSPARK_LOCAL_ARGMAX": "use_local_argmax_reduction in --speculative-config",
    "VLLM_DSPARK_CONFIDENCE_SCHEDULER": "enable_adaptive_verification in --speculative-config",
}


def launch_warnings(deployment: Deployment, env: Mapping[str, str]) -> Iterator[str]:
    """Every warning about a launch. `env` is the whole environment of this node's server."""
    s = deployment.here
    yield from deployment.warnings
    wanted = (s.max_num_seqs or 0) * (deployment.draft_tokens + 1)
    if s.graph and s.graph < wanted and s.cudagraph_mode != "NONE":
        yield (
            f"GRAPH={s.graph} is below {wanted}, which is {s.max_num_seqs} sequences x "
            f"({deployment.draft_tokens} draft tokens + 1): above "
            f"{s.graph // (deployment.draft_tokens + 1)} sequences, decoding runs without "
            "CUDA graphs"
        )
    if s.gpus and len(s.gpus) > deployment.cluster.gpus_per_node:
        yield f"only the first {deployment.cluster.gpus_per_node} of GPUS will be used"
    if deployment.unplanned:
        yield f"this checkpoint could not be checked: {deployment.unplanned}"
    if (s.card_memory or s.kv_cache_memory) and (fault := misfit(deployment, s.card_memory or ())):
        yield fault
    if any(name == "NCCL_IB_GID_INDEX" for _, name in deployment.profile.entries):
        yield "NCCL_IB_GID_INDEX is pinned, but it moves when a link or a host restarts; drop it"
    if any((address or "").startswith(EXAMPLE_NETWORK) for address in deployment.cluster.addresses):
        yield f"{EXAMPLE_NETWORK}x is only an example; give each node's own NODEn_ADDRESS"
    if s.p2p and (objection := p2p_objection(env, ())):
        yield f"P2P=1 has no effect, because {objection}"
    yield from _all_reduce_sizes(deployment, env)
    yield from _unread_by_vllm(deployment, env)
    yield from _lost_from_the_environment(deployment, env)


def _all_reduce_sizes(deployment: Deployment, env: Mapping[str, str]) -> Iterator[str]:
    settings, model = AllReduceSettings.from_env(env), deployment.model
    if model is None or not settings.sizes_by_hand:
        return
    if (forced := Variable.ALLREDUCE.switch(env)) is False:
        return
    gpus = deployment.local_gpus
    if not wants_our_all_reduce(
        forced,
        needs_plan=model.needs_plan(model.config, deployment.parallel),
        p2p_is_off=bool(p2p_objection(env, [gpu.name for gpu in gpus])),
        chip=gpus[0].chip if gpus else deployment.named_chip,
    ):
        yield "the all-reduce's sizes are set, but at this TP it runs only with PCIE_ALLREDUCE=1"
        return
    streams = deployment.here.max_num_seqs or _MOST_SEQS_BY_DEFAULT
    hidden, tokens = model.hidden_size, deployment.draft_tokens
    if missed := missed_decoding(settings, hidden, streams, deployment.draft, tokens):
        yield missed


def _unread_by_vllm(deployment: Deployment, env: Mapping[str, str]) -> Iterator[str]:
    """Names a fork's switches: one line for each that has a replacement, and one for the rest."""
    vllm, without = f"vLLM {table().release}", []
    for name in sorted({*env, *(name for _, name in deployment.profile.entries)}):
        known = name in table().variables or name in keys.FIELD_OF_KEY
        if not name.startswith("VLLM_") or known or not is_current():
            continue
        instead = _INSTEAD_OF.get(name) or flag_of_key(name[5:])
        meant = guess(name, table().variables, 0.92) or guess(name[5:], keys.FIELD_OF_KEY, 0.9)
        if advice := f"; use {instead}" if instead else did_you_mean(meant):
            yield f"{name} has no effect, as {vllm} does not read it{advice}"
        else:
            without.append(name)
    if without:
        has, it = ("has", "it") if len(without) == 1 else ("have", "them")
        yield f"{', '.join(without)} {has} no effect, as {vllm} does not read {it}"


def _is_read_by_server(name: str) -> bool:
    only_ours = name.startswith("VLLM_") and name not in table().variables
    return keys.is_passed(name) and not only_ours


def _lost_from_the_environment(deployment: Deployment, env: Mapping[str, str]) -> Iterator[str]:
    """Names the variables that will have no effect. It shows no value: one may be secret."""
    profile, unread = deployment.profile, []
    for name, value in sorted(os.environ.items()):
        if not value or name in profile.referenced or not name.isupper():
            continue
        entry = profile.entry(keys.FIELD_OF_KEY.get(name, name), deployment.here.node_rank)
        if entry and entry.value.replace(" ", "") == value.replace(" ", ""):
            continue
        if name in env and env[name] != value and name != "PATH":
            yield f"{entry or 'the profile'} replaces the environment's {name}"
        elif name not in env or (looks_like_key(name, value) and not _is_read_by_server(name)):
            unread.append(name)
        elif name in profile.emptied:
            yield f"{name} is empty in the profile, but the server inherits it; run `unset {name}`"
    if unread:
        yield (
            f"the environment's {', '.join(unread)} will not be used; give a setting as KEY=VALUE "
            "after the profile's name"
        )
