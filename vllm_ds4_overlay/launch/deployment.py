"""A profile joined with its checkpoint's config and this host: the nodes, the draft, the GPUs."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.base.drafts import FIX_BY_MODE, Draft, wrong_draft
from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.checkpoint.formats import check_overrides, corrections_for
from vllm_ds4_overlay.checkpoint.source import offline_config
from vllm_ds4_overlay.estimate.footprint import ShardingChoices
from vllm_ds4_overlay.hardware.backends import B12X, FORCE_A16, KERNELS, Kernels, planned_backend
from vllm_ds4_overlay.hardware.cards import USUAL_CHIP, Capability
from vllm_ds4_overlay.hardware.gpus import Gpu, visible_gpus
from vllm_ds4_overlay.launch.flags import SPECULATIVE, Options
from vllm_ds4_overlay.launch.keys import Settings
from vllm_ds4_overlay.launch.profile import Profile
from vllm_ds4_overlay.launch.shape import Cluster, read_cluster, read_drafting, with_flags
from vllm_ds4_overlay.launch.vllm_options import find_option
from vllm_ds4_overlay.models import (
    DEFAULT_ARCHITECTURE,
    default_checkpoint,
    find_architecture,
    find_release,
    read_model,
)
from vllm_ds4_overlay.models.base import Architecture, Model
from vllm_ds4_overlay.sharding.plan import Layout, Parallelism


@dataclass(frozen=True)
class Deployment:
    profile: Profile
    options: Options = field(repr=False)  # the user's flags, but for those that set a key
    cluster: Cluster
    shared: Settings  # without any node's own values
    default_checkpoint: str
    model: Model | None  # None if its config is not on this host, or has no plan
    unplanned: str  # why not, in the second case
    draft: Draft | None
    draft_tokens: int
    kernels: Kernels
    config: Mapping[str, Any] | None = field(repr=False)  # None if it is not on this host
    warnings: Sequence[str]  # about the profile's file, its flags and its model

    @property
    def here(self) -> Settings:
        """The settings of the node that this host is."""
        return self.cluster.settings[self.shared.node_rank]

    def checkpoint(self, node: int) -> str:
        return _checkpoint(self.cluster.settings[node], self.default_checkpoint)

    @property
    def known_architecture(self) -> Architecture | None:
        """None for another model, and for one whose config is not on this host."""
        return find_architecture(self.config or {})

    @property
    def architecture(self) -> Architecture:
        """The one to check a host for. It may be assumed, so no flag follows from it."""
        return self.known_architecture or DEFAULT_ARCHITECTURE

    def has_flag(self, *names: str) -> bool:
        """Whether the user gave one of these flags. A switch must be turned as its name says."""
        given = [(self.options.get(option.name), on) for option, on in map(find_option, names)]
        return any(value is not None and (value is not False) == on for value, on in given)

    @cached_property
    def env(self) -> Mapping[str, str]:
        """What this host's server inherits or is passed, with its GPUs and its choice of P2P."""
        s = self.here
        env = {**os.environ, **self.profile.passed(s.node_rank)}
        if s.gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(s.gpus)
        if s.p2p is not None:
            env[Variable.ALLREDUCE_P2P] = str(int(s.p2p))
        return env

    @property
    def simulated(self) -> bool:
        return bool(Variable.SIM.text(self.env))

    @property
    def own_draft(self) -> Draft | None:
        """The draft that this checkpoint must hold; None if the flags take it from another."""
        own = self.checkpoint(self.here.node_rank)
        source = self.draft and self.options.get(SPECULATIVE, {}).get("model")
        return self.draft if not source or source == own else None

    @property
    def draft_backend(self) -> str | None:
        b12x = B12X if self.kernels.moe == B12X else None
        said = self.options.get(SPECULATIVE, {}).get("moe_backend") if self.draft else None
        return str(said) if said else self.here.draft_moe_backend or b12x

    @property
    def parallel(self) -> Parallelism:
        replicas = self.here.dp * self.options.get("--prefill-context-parallel-size", 1)
        return Parallelism(
            self.cluster.tp,
            max(1, replicas),
            expert_parallel=self.has_flag("--enable-expert-parallel"),
            balanced=self.has_flag("--enable-eplb"),
        )

    @cached_property
    def local_gpus(self) -> list[Gpu]:
        """The GPUs that this node's ranks will take; none unless all of them are here."""
        if self.simulated or self.has_flag("--device-ids"):
            return []
        with suppress(Ds4Error):
            gpus = visible_gpus(self.env)
            if len(gpus) >= self.cluster.gpus_per_node:
                return gpus[: self.cluster.gpus_per_node]
        return []

    @property
    def named_chip(self) -> Capability | None:
        """The profile's chip. None where this host has another, which the start then judges."""
        if simulated := re.fullmatch(r"sm(\d\d?)(\d)", Variable.SIM.text(self.env).lower()):
            return int(simulated[1]), int(simulated[2])
        named = self.shared.card_chip
        return named if named and all(gpu.chip == named for gpu in self.local_gpus[:1]) else None

    @property
    def sharding(self) -> ShardingChoices:
        a16 = self.kernels.a16 or self.env.get(FORCE_A16) == "1"
        return ShardingChoices(
            self.cluster.tp,
            self.here.pp,
            self.draft is not None,
            self.here.layout or Layout.AUTO,
            planned_backend(self.kernels.moe, a16),
            planned_backend(self.draft_backend or self.kernels.moe, a16),
            autotune=not self.has_flag("--no-enable-flashinfer-autotune"),
            chip=self.shared.card_chip or USUAL_CHIP,
        )


def resolve(profile: Profile, flags: Options, warnings: Sequence[str]) -> Deployment:
    """Turns a profile into typed settings for each node, for `checks` to judge."""
    shared, cluster = profile.settings(), read_cluster(profile)
    here, drafting = cluster.settings[shared.node_rank], read_drafting(profile, shared)
    wants_dspark = drafting.kind is Draft.DSPARK or (not drafting.kind and drafting.tokens)
    default = default_checkpoint(Draft.DSPARK if wants_dspark else Draft.MTP)
    drafting = with_flags(drafting, flags)  # only now: a flag never changes the checkpoint
    checkpoint = _checkpoint(here, default)
    model, unplanned = None, ""
    stored = str(flags.get("--hf-config-path", checkpoint))
    if (config := offline_config(stored, here.revision, hub_cache(profile))) is not None:
        config = _with_overrides(config, flags.get("--hf-overrides"), Path(checkpoint))
        try:
            model = read_model(config)
        except BadInputError as error:  # vLLM may still serve it, at a size that divides
            unplanned = str(error)
    architecture, tokens = find_architecture(config or {}), drafting.tokens
    draft = drafting.kind or (architecture and architecture.draft_in(config or {})) or Draft.DSPARK
    if config is None:
        assumed = "; its draft is taken to be DSpark, unless you set MODE"
        warnings = [
            *warnings,
            f"the config.json of {checkpoint} is not on this host, so only the start checks this "
            f"launch and chooses its parsers{assumed if tokens and not drafting.kind else ''}",
        ]
    elsewhere = tokens and flags.get(SPECULATIVE, {}).get("model")
    fault = model and wrong_draft(draft, model.draft, FIX_BY_MODE)
    if fault and tokens and not elsewhere and drafting.asked_by:
        raise drafting.asked_by.error(f"asks for a draft, but {checkpoint} {fault}")
    return Deployment(
        *(profile, flags, cluster, shared, default, model, unplanned),
        draft=draft if tokens else None,
        draft_tokens=tokens,
        kernels=_kernels(profile, shared),
        config=config,
        warnings=(*profile.warnings, *warnings),
    )


def _with_overrides(config: dict[str, Any], overrides: object, folder: Path) -> dict[str, Any]:
    if overrides is not None and not isinstance(overrides, dict):
        raise BadInputError("--hf-overrides must be a JSON object; put single quotes around it")
    asked = config | (overrides or {})
    if overrides and (changes := corrections_for(folder, asked)):
        check_overrides(asked | changes, overrides, folder)
        return asked | changes
    return asked


def hub_cache(profile: Profile) -> str | None:
    """Where the profile makes this node's server keep downloads, if it does."""
    passed = profile.passed(profile.value("node_rank") or 0)
    home = passed.get("HF_HOME")
    return passed.get("HF_HUB_CACHE") or os.environ.get("HF_HUB_CACHE") or (home and f"{home}/hub")


def _checkpoint(settings: Settings, default: str) -> str:
    model = settings.model or default
    return model if os.path.exists(model) else find_release(model) or model  # noqa: PTH110


def _kernels(profile: Profile, s: Settings) -> Kernels:
    whole, moe = profile.entry("backend"), profile.entry("moe_backend")
    kernels = KERNELS.get(s.backend or "", Kernels())
    if moe is None or s.moe_backend == kernels.moe:
        return kernels
    if whole and kernels.moe and whole.layer == moe.layer:
        raise moe.error(f"contradicts {whole}, which means {kernels.moe}; keep one of them")
    if whole and kernels.moe and whole.layer > moe.layer:
        return kernels
    return replace(kernels, moe=s.moe_backend, a16=False)
