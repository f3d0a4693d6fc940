"""The long prompt of the GPU checks: what it reaches."""

import pytest

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
from vllm_ds4_overlay.lab.demo import long_prompt, one_gpu
from vllm_ds4_overlay.lab.demo.long_prompt import JUDGED, LENGTH, judge
from vllm_ds4_overlay.lab.demo.run import speculative_flags
from vllm_ds4_overlay.lab.demo.server import ONLY_THE_SIMULATOR, STOCK_TOLERANCE


@pytest.mark.serve
@pytest.mark.thorough
def test_it_reaches_the_split_indexer_and_keys_that_are_dropped(serve, tmp_path):
    sizes = {"num_hidden_layers": 2, "compress_ratios": [0, 4, 0], "index_n_heads": 64}
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 2}
    write_checkpoint(tmp_path, one_gpu.config(Draft.MTP, **sizes))
    flags = [*long_prompt.FLAGS, "--max-num-batched-tokens", "256"]
    with serve(tmp_path, 1, "sm90", flags, ONLY_THE_SIMULATOR) as server:
        stock = long_prompt.ask(server, 640)
    with serve(tmp_path, 3, "sm90", [*flags, *speculative_flags(Draft.MTP)]) as server:
        answer = long_prompt.ask(server, 640)

    assert (stock.scorers, answer.scorers) == (set(), {0, 1, 2})
    assert answer.completion.tokens == stock.completion.tokens
    for rows in answer.selected.values():
        assert list(rows) == list(JUDGED)
        assert len(set(range(LENGTH // 4)) - set(rows[LENGTH])) == 113  # in the decoded row
    passed, line = judge(answer, stock, 3, STOCK_TOLERANCE)
    print(line)
    assert passed
