"""Faults that the loader could have, planted in the running code."""

from dataclasses import replace

from tests.integration.plugin.test_planted_faults import misplace
from vllm_ds4_overlay.models.decoder.model import QUERY
from vllm_ds4_overlay.sharding.plan import HEADS, ROUTED


def shifted(dim, parts):
    """Rank 1's shard starts early, by one of so many parts of the dimension."""
    return misplace(dim, lambda s, rank: replace(s, start=s.start - s.total // parts * (rank == 1)))


def tile_the_scales(_):
    import torch

    from vllm_ds4_overlay.plugin import loading

    right = loading.load_shard

    def wrong(destination, source, spec, shard, copy, row_copies):
        def tiled(to, part):
            copy(to, torch.cat([part[::row_copies]] * row_copies))

        right(destination, source, spec, shard, tiled, row_copies)

    loading.load_shard = wrong


def load_every_table_from_row_0(_):
    from vllm.models.deepseek_v41.common import engram

    def wrong(param, stored):
        param.data.copy_(stored[: len(param)].view(param.dtype))

    engram.ParallelEngramEmbedding._weight_loader = staticmethod(wrong)


FAULTS = {
    "heads": (shifted(QUERY, 64), r"wq_b\.\w+ does not rejoin"),
    "sinks": (shifted(HEADS, 64), "attn_sink does not rejoin"),
    "experts": (shifted(ROUTED, 18), r"experts\.0\.w1\.\w+ does not rejoin"),
    "scales": (tile_the_scales, r"\.scale does not rejoin"),
    "engram": (load_every_table_from_row_0, r"engram\.embed\.\w+ does not rejoin"),
}
