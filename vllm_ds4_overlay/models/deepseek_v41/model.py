"""The sizes of a DeepSeek V4.1 checkpoint, and where it departs from V4."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.hardware.backends import MoeBackend, find_backend
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.base import Config, config_size
from vllm_ds4_overlay.models.deepseek_v4.model import DeepseekV4
from vllm_ds4_overlay.models.deepseek_v41 import config as keys
from vllm_ds4_overlay.models.deepseek_v41 import releases, tensors, tiny
from vllm_ds4_overlay.policy import deepseek_v41
from vllm_ds4_overlay.sharding.plan import HEADS, VOCAB, Dimension, Group
from vllm_ds4_overlay.sharding.storage import MXFP8_BLOCK, Format
from vllm_ds4_overlay.sharding.tensors import TensorSpec

if TYPE_CHECKING:  # every vLLM process imports this module, and few of them estimate
    from vllm_ds4_overlay.estimate.kv_cache import LayerCache
    from vllm_ds4_overlay.estimate.workspaces import Workspaces
    from vllm_ds4_overlay.policy.request import LaunchRequest

_VOCAB_BLOCK = 32  # so that the released vocabulary is not padded where vLLM divides it
_AMPERE = (8, 0)
_MARLIN_ALIGNMENT = 64  # V4.1's own, on SM80 and SM90


@dataclass(frozen=True, kw_only=True)
class DeepseekV41(DeepseekV4):
    NAME, KEY = "DeepSeek V4.1", "v4.1"
    RELEASES = releases.RELEASES
    # The target is itself the vision wrapper, and builds its language model without the registry.
    TARGET_CLASS, WRAPPER_CLASS = "DeepseekV41ForCausalLM", None  # type: ignore[assignment]
    DRAFT_CLASSES: ClassVar = {"DSparkV41DraftModel": Draft.DSPARK}
    PARSER, BLOCK_SIZE = "deepseek_v41", None  # type: ignore[assignment]
    PARSER_MODULE = "vllm_ds4_overlay.plugin.deepseek_v41.parsers"
    ADAPTER = "vllm_ds4_overlay.plugin.deepseek_v41.adapter:DeepseekV41Adapter"
    IN_TRANSFORMERS = False
    AMPERE_INDEXER_DTYPES = ("mxfp4",)
    RESERVED_TOKENS: ClassVar = {releases.IMAGE_TOKEN_ID: releases.IMAGE_TOKEN}

    kv_sources: tuple[int, ...]  # the layers that write the compressed caches, which others read
    index_sources: tuple[int, ...]
    candidate_blocks: int  # that one indexer leaves for the later ones to choose from
    engram: keys.Engram
    tower: keys.VisionTower
    draft_experts: int
    draft_experts_per_tok: int

    matches = staticmethod(keys.matches)
    needs_plan = staticmethod(keys.needs_plan)
    draft_fault = staticmethod(keys.draft_fault)
    cut_to = staticmethod(keys.cut_to)
    with_tokenizer = staticmethod(keys.with_tokenizer)
    check_planned_hardware = staticmethod(deepseek_v41.check_hardware)
    check_planned_options = staticmethod(deepseek_v41.check_options)
    tiny_config = staticmethod(tiny.tiny_config)

    @staticmethod
    def draft_in(config: Config) -> Draft | None:
        return keys.read_draft(config)[0]

    @staticmethod
    def check_request(request: "LaunchRequest") -> None:
        """V4's limits do not hold here, and vLLM names those that do."""

    @staticmethod
    def runs_on(chip: Capability) -> bool:
        return chip == _AMPERE or chip >= deepseek_v41.HOPPER

    @classmethod
    def from_config(cls, config: Config) -> Self:
        flat = keys.flatten(config)
        ratios, (kv_sources, index_sources) = keys.read_ratios(flat), keys.read_sources(flat)
        stages = keys.read_draft(config)[1]
        # What the two have in common is read as a V4 whose layers compress nothing.
        plain = {"compress_ratios": [0] * len(ratios), "layer_types": None, "num_hash_layers": 0}
        drafted = dict.fromkeys(("n_mtp_layers", "num_nextn_predict_layers"), stages)
        common = DeepseekV4.from_config(flat | plain | drafted)
        keys.check_formats(flat)

        def of_draft(key: str) -> int:
            return config_size(f"dspark_{key}", flat.get(f"dspark_{key}") or flat[key], most=4096)

        inherited: dict[str, Any] = {one.name: getattr(common, one.name) for one in fields(common)}
        inherited.update(config=config, compress_ratios=ratios)
        candidates = flat.get("candidate_topk_blocks", 0)
        return cls(
            **inherited,
            kv_sources=kv_sources,
            index_sources=index_sources,
            candidate_blocks=config_size("candidate_topk_blocks", candidates, least=0),
            engram=keys.read_engram(flat),
            tower=keys.read_vision(flat),
            draft_experts=of_draft("n_routed_experts"),
            draft_experts_per_tok=of_draft("num_experts_per_tok"),
        )

    @cached_property
    def dimensions(self) -> Mapping[str, Dimension]:
        shared = self._decoder_dimensions()
        keys_and_value = (self.hc_mult + 1) * self.hidden_size
        return shared | {
            HEADS: replace(shared[HEADS], droppable=False),
            VOCAB: replace(shared[VOCAB], block=_VOCAB_BLOCK),
            tensors.ENGRAM_OUTPUT: Dimension(keys_and_value, MXFP8_BLOCK, Group.EVEN_OR_WHOLE),
        }

    @cached_property
    def target_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.target_tensors(self))

    @cached_property
    def draft_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.draft_tensors(self))

    @cached_property
    def foreign_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.vision_tensors(self))

    @property
    def of_draft(self) -> Self:
        return replace(
            self,
            n_routed_experts=self.draft_experts,
            num_experts_per_tok=self.draft_experts_per_tok,
        )

    @property
    def stage_starts(self) -> tuple[int, ...]:
        """Only FlashMLA can pass a shared cache on to the next stage, and not beside a draft."""
        return (*range(min(self.kv_sources)), *self.kv_sources)

    def corrections(self, target: Format, draft: Format | None) -> dict[str, Any]:
        return {}

    def stock_alignment(self, backend: MoeBackend, chip: Capability) -> int:
        is_narrow = backend == find_backend("marlin") and chip in (_AMPERE, deepseek_v41.HOPPER)
        return _MARLIN_ALIGNMENT if is_narrow else backend.alignment

    def gains_from_plan(self, tp: int, backend: MoeBackend, chip: Capability) -> bool:
        padded = self.moe_intermediate_size % (tp * self.stock_alignment(backend, chip))
        return bool(padded) and backend.unequal_widths

    def resident_share(self, spec: TensorSpec, tp: int, chip: Capability) -> float:
        from vllm_ds4_overlay.estimate.deepseek_v41 import resident_share

        return resident_share(self, spec, tp, chip)

    def host_tables(self, tp: int, layers: range) -> list[list[int]]:
        from vllm_ds4_overlay.estimate.deepseek_v41 import host_tables

        return host_tables(self, tp, layers)

    def kv_caches(self, draft_stages: int, chip: Capability) -> Iterator["LayerCache"]:
        from vllm_ds4_overlay.estimate.deepseek_v41 import kv_caches

        return kv_caches(self, draft_stages)

    def buffer_bytes(self, layers: range, draft: Draft | None, max_batched: int) -> int:
        """V4's, and the candidates of each token."""
        candidates = 4 * self.candidate_blocks * max_batched
        return super().buffer_bytes(layers, draft, max_batched) + candidates

    @property
    def workspaces(self) -> type["Workspaces"]:
        from vllm_ds4_overlay.estimate.deepseek_v41 import DeepseekV41Workspaces

        return DeepseekV41Workspaces
