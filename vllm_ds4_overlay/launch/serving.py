"""A profile joined with its checkpoint's config and this host: the draft, the stages, the fit."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_ds4_overlay.checkpoint.source import offline_config
from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.launch import memory
from vllm_ds4_overlay.launch.backends import KERNELS, Kernels, check_backend
from vllm_ds4_overlay.launch.flags import Flag
from vllm_ds4_overlay.launch.gpus import Gpu, choose, list_gpus
from vllm_ds4_overlay.launch.keys import Settings
from vllm_ds4_overlay.launch.profile import Profile
from vllm_ds4_overlay.launch.shape import Cluster, blame, read_cluster, read_drafting, with_flags
from vllm_ds4_overlay.plan.draft import check_draft_servable
from vllm_ds4_overlay.plan.fit import Estimate
from vllm_ds4_overlay.plan.footprint import Sharding, shard_plan
from vllm_ds4_overlay.plan.geometry import Draft
from vllm_ds4_overlay.plan.model import Model
from vllm_ds4_overlay.plan.releases import FLASH, FLASH_0731, find_release

_INSTEAD = {
    Draft.MTP: "holds an MTP draft and no DSpark; set MODE=standard-mtp2",
    Draft.DSPARK: "holds a DSpark draft and no MTP; set MODE=dspark",
    None: "holds no draft; set MODE=standard-mtp0",
}


@dataclass(frozen=True)
class Serving:
    profile: Profile
    flags: tuple[Flag, ...]  # the user's own, but for those that set a key
    cluster: Cluster
    here: Settings  # of the node that this host is
    default_checkpoint: str
    model: Model | None  # None if its config is not on this host, or has no plan
    unplanned: str  # why not, in the second case
    draft: Draft | None
    draft_tokens: int
    kernels: Kernels

    def checkpoint(self, node: int) -> str:
        return _checkpoint(self.profile.settings(node), self.default_checkpoint)

    def has_flag(self, *names: str) -> bool:
        return any(flag.name in names for flag in self.flags)

    def variable(self, name: str) -> str:
        """As the server on this host will see it."""
        return self.profile.passed(self.here.node_rank).get(name, os.environ.get(name, ""))

    @property
    def simulated(self) -> bool:
        return bool(self.variable("DS4_SIM").strip())

    @property
    def draft_backend(self) -> str | None:
        b12x = self.kernels.moe if self.kernels.moe == "b12x" else None
        return self.here.draft_moe_backend or b12x

    @property
    def gpu_names(self) -> tuple[str, ...] | None:
        inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
        return self.here.gpus or (None if inherited is None else tuple(inherited.split(",")))

    @cached_property
    def local_gpus(self) -> list[Gpu]:
        """Those that this node's ranks will take; none unless all of them are here."""
        with suppress(Ds4Error):
            gpus = [] if self.simulated else choose(list_gpus(), self.gpu_names)
            if len(gpus) >= self.cluster.gpus_per_node:
                return gpus[: self.cluster.gpus_per_node]
        return []

    @property
    def sharding(self) -> Sharding:
        return memory.sharding_of(self)

    def estimate(self, cards: tuple[int, ...]) -> Estimate | None:
        return memory.estimate_of(self, cards)

    @cached_property
    def partition(self) -> tuple[int, ...] | None:
        s = self.here
        if s.pp_layers and len(s.pp_layers) != s.pp:
            raise blame(self.profile, "give one number for each stage", "pp_layers", "pp")
        if s.pp == 1:
            return None
        cards = s.card_memory or ()
        if not cards and self.cluster.nodes == 1 and s.dp == 1:
            cards = tuple(gpu.total_bytes for gpu in self.local_gpus if gpu.total_bytes)
        if found := self.estimate(cards):
            return tuple(map(len, found.stages))
        if s.pp_layers:
            return s.pp_layers
        why = self.unplanned or "its config.json is not on this host"
        fault = f"cannot split {self.checkpoint(s.node_rank)}: {why}. Set PP_LAYERS"
        raise blame(self.profile, fault, "pp")


def resolve(profile: Profile, flags: tuple[Flag, ...]) -> Serving:
    cluster, drafting = read_cluster(profile), read_drafting(profile)
    here = profile.settings(profile.settings().node_rank)
    wants_dspark = drafting.kind is Draft.DSPARK or (not drafting.kind and drafting.tokens)
    default = FLASH_0731 if wants_dspark else FLASH
    drafting = with_flags(drafting, flags)  # only now: a flag never changes the checkpoint
    checkpoint = _checkpoint(here, default)
    model, unplanned = None, ""
    if (config := offline_config(checkpoint, here.revision, hub_cache(profile))) is not None:
        try:
            model = Model.from_config(config)
        except BadInputError as error:  # vLLM may still serve it, at a size that divides
            unplanned = str(error)
    draft = drafting.kind or (model and model.geometry.draft) or Draft.DSPARK
    tokens = drafting.tokens
    if tokens and model and draft is not model.geometry.draft and drafting.asked_by:
        fault = f"asks for a draft, but {checkpoint} {_INSTEAD[model.geometry.draft]}"
        raise drafting.asked_by.error(fault)
    serving = Serving(
        *(profile, flags, cluster, here, default, model, unplanned),
        draft=draft if tokens else None,
        draft_tokens=tokens,
        kernels=_kernels(profile),
    )
    _check(serving)
    return serving


def hub_cache(profile: Profile) -> str | None:
    """Where the profile makes this node's server keep downloads, if it does."""
    passed = profile.passed(profile.settings().node_rank)
    home = passed.get("HF_HOME")
    return passed.get("HF_HUB_CACHE") or os.environ.get("HF_HUB_CACHE") or (home and f"{home}/hub")


def _checkpoint(settings: Settings, default: str) -> str:
    model = settings.model or default
    return model if os.path.exists(model) else find_release(model) or model  # noqa: PTH110


def _kernels(profile: Profile) -> Kernels:
    s, whole, moe = profile.settings(), profile.entry("backend"), profile.entry("moe_backend")
    kernels = KERNELS.get(s.backend or "", Kernels())
    if moe is None or s.moe_backend == kernels.moe:
        return kernels
    if whole and kernels.moe and whole.layer == moe.layer:
        raise moe.error(f"contradicts {whole}, which means {kernels.moe}; keep one of them")
    if whole and kernels.moe and whole.layer > moe.layer:
        return kernels
    return replace(kernels, moe=s.moe_backend, a16=False)


def _check(serving: Serving) -> None:
    """What vLLM would refuse too, but only after it has started."""
    profile, s, model = serving.profile, serving.here, serving.model
    if s.model is None and serving.simulated:
        raise blame(profile, "the simulator needs MODEL=DIR; make one with `vllm-ds4 tiny DIR`")
    if s.max_batched and (s.max_num_seqs or 0) > s.max_batched:
        fault = "a batch must have a token for each sequence; raise MAX_BATCHED"
        raise blame(profile, fault, "max_num_seqs", "max_batched")
    if serving.cluster.nodes > 1 and s.port == s.master_port:
        raise blame(profile, "PORT and MASTER_PORT must differ", "port", "master_port")
    if model is None:
        return
    too_long = (s.max_model_len or 0) > model.positions
    if too_long and serving.variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        raise blame(profile, f"the model takes at most {model.positions} tokens", "max_model_len")
    for name, backend in (
        ("moe_backend", serving.kernels.moe),
        ("draft_moe_backend", serving.draft and serving.draft_backend),
    ):
        try:
            check_backend(backend, model.geometry)
        except BadInputError as error:
            raise blame(profile, str(error), name) from None
    try:
        shard_plan(model, serving.sharding)
        if serving.draft:
            check_draft_servable(model.geometry)
    except BadInputError as error:
        raise blame(profile, str(error), "tp", "layout", "backend", "mode") from None
