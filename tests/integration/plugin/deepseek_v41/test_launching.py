"""Which launches of V4.1 get the plan, which stay vLLM's own, and which are refused."""

import pytest

from tests.integration.plugin.test_front_end import parsers
from tests.support.builds import build, engine_config, joined
from tests.support.zygote import RankError

TEXT = {"language_model_only": True}


def test_a_size_that_divides_is_rotated_only_where_nothing_is_lost(zygote, tiny_v41):
    cases = [
        (4, {}, True),
        (8, {}, True),
        (2, {}, False),
        (4, {"moe_backend": "flashinfer_cutlass"}, False),
        (4, {"enable_expert_parallel": True}, False),
        (4, {"load_format": "sharded_state"}, False),
        (4, {"block_size": 128}, False),
    ]

    def decide():
        from vllm_ds4_overlay.plugin.config import depends_on_plan, draft_of, is_planned

        configs = [engine_config(tiny_v41, tp, "dspark", **TEXT, **more) for tp, more, _ in cases]
        assert not any(depends_on_plan(config.model_config) for config in configs)
        return [(is_planned(c.model_config), is_planned(draft_of(c))) for c in configs]

    assert zygote.run(decide) == [(planned, planned) for *_, planned in cases]


def on_chip(major, minor):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    chip = DeviceCapability(major, minor)
    type(current_platform).get_device_capability = classmethod(lambda *_, **__: chip)


def test_other_chips_and_the_padded_layout_keep_vllms_own_model(zygote, tiny_v41):
    def is_planned(*chip):
        on_chip(*chip)
        return hasattr(engine_config(tiny_v41, 4, **TEXT).model_config.hf_config, "ds4_overlay")

    assert zygote.run(lambda: [is_planned(8, 0), is_planned(10, 0), is_planned(9, 0)]) == [0, 0, 1]
    assert not zygote.run(lambda: is_planned(12, 0), {"DS4_LAYOUT": "padded"})


def test_nodes_that_decide_differently_stop(zygote, tiny_v41):
    def on_rank(rank):
        more = {"block_size": 128} if rank.number == 3 else {}
        with joined(rank, engine_config(tiny_v41, 4, **TEXT, **more)) as config:
            build(config, device="meta")

    with pytest.raises(RankError, match="DS4_LAYOUT"):
        zygote.on_ranks(4, on_rank)


def test_what_is_not_verified_is_refused_by_name(zygote, tiny_v41):
    cases = {
        "expert parallelism": {"enable_expert_parallel": True},
        "pipeline parallelism": {"pipeline_parallel_size": 2},
        "data or prefill context parallelism": {"data_parallel_size": 2},
        "the MoE backend triton": {"moe_backend": "triton"},
        "--block-size 256": {"block_size": 256},
        "--linear-backend marlin": {"linear_backend": "marlin"},
        "sm_80": {},
    }

    def refusals():
        said = []
        for options in cases.values():
            on_chip(*(12, 0) if options else (8, 0))
            with pytest.raises(Exception, match=r"V4\.1 at TP 3") as caught:
                engine_config(tiny_v41, 3, **TEXT, **options)
            said.append(str(caught.value))
        return said

    for name, message in zip(cases, zygote.run(refusals), strict=True):
        assert f"not verified with {name}" in message


def test_a_server_gets_v41s_parsers_with_the_mends_of_v4s(zygote, tiny_v41):
    def parse():
        from transformers import AutoTokenizer
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.reasoning import ReasoningParserManager
        from vllm.tool_parsers import ToolParserManager

        names, tokenizer = parsers(tiny_v41, "-tp", 3), AutoTokenizer.from_pretrained(tiny_v41)
        tool = {"type": "function", "function": {"name": "now", "parameters": {}}}
        request = ChatCompletionRequest(messages=[], tools=[tool])
        reasoning = ReasoningParserManager.get_reasoning_parser(names[0])(
            tokenizer, chat_template_kwargs={"thinking": True}
        )
        dsml = "\uff5cDSML\uff5c"
        call = f'<{dsml} calls>\n<{dsml} invoke name="now">\n</{dsml} invoke>\n</{dsml} calls>'
        tools = ToolParserManager.get_tool_parser(names[1])(tokenizer, request.tools)
        called = [one.function.name for one in tools.extract_tool_calls(call, request).tool_calls]
        return names, reasoning.extract_reasoning("why</think>a <think> tag", request), called

    names = ("deepseek_v41", "deepseek_v41", True)
    assert zygote.run(parse) == (names, ("why", "a <think> tag"), ["now"])
