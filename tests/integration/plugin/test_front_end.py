"""A server's defaults and parsers, through vLLM's own command line and parser classes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integration.plugin.test_config import LLAMA
from tests.support.zygote import RankError

BAR = "\N{FULLWIDTH VERTICAL LINE}"
ASSISTANT = f"<{BAR}Assistant{BAR}>"
V4 = "deepseek_v4"


def parsed(folder, *flags):
    """As `vllm serve` does it, up to the engine's config."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", str(folder), *map(str, flags)])
    args.model = args.model_tag
    return args, AsyncEngineArgs.from_cli_args(args).create_engine_config()


def parsers(folder, *flags):
    args, config = parsed(folder, *flags)
    reasoning = args.structured_outputs_config.reasoning_parser
    assert config.structured_outputs_config.reasoning_parser == reasoning
    return reasoning, args.tool_call_parser, args.enable_auto_tool_choice


def test_v4_gets_each_parser_that_the_user_left_open(zygote, checkpoint, tmp_path):
    (tmp_path / "serve.yaml").write_text("enable-auto-tool-choice: false\nreasoning_parser: none\n")
    expected = {
        ("-tp", 3): (V4, V4, True),
        ("--tool-call-parser", V4): (V4, V4, True),
        ("--reasoning-parser=",): ("", V4, True),
        ("--no-enable-auto-tool",): (V4, None, False),
        ("--config", tmp_path / "serve.yaml"): ("", None, False),
        ("--tool-call-parser=hermes",): (V4, "hermes", False),
        ("--reasoning-parser=deepseek_r1",): ("deepseek_r1", V4, True),
        ("--structured-outputs-config.reasoning_parser", "qwen3"): ("qwen3", V4, True),
        ("--skip-tokenizer-init",): ("", None, False),
    }
    folder = checkpoint()
    assert zygote.run(lambda: {flags: parsers(folder, *flags) for flags in expected}) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run-batch -i in -o out -tp 3 --model", (V4, V4, True)),
        ("run-batch -i in -o out --no-enable-auto-tool-choice --model", (V4, None, False)),
        ("launch render --model", (V4, V4, True)),
    ],
)
def test_vllms_other_chat_front_ends_get_the_parsers_too(zygote, checkpoint, command, expected):
    folder = checkpoint()

    def chosen():
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.entrypoints.cli import launch, run_batch
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = FlexibleArgumentParser()
        commands = parser.add_subparsers(dest="subparser")
        for one in (*launch.cmd_init(), *run_batch.cmd_init()):
            one.subparser_init(commands)
        args = parser.parse_args([*command.split(), str(folder)])
        AsyncEngineArgs.from_cli_args(args).create_engine_config()
        reasoning = args.structured_outputs_config.reasoning_parser
        return reasoning, args.tool_call_parser, args.enable_auto_tool_choice

    # A key is for servers, so one in the environment changes nothing for a batch.
    assert zygote.run(chosen, {"VLLM_API_KEY": "k"}) == expected


def test_another_models_options_stay_as_they_are_without_the_plugin(zygote, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))

    def options():
        args, _ = parsed(tmp_path, "--api-key=k")
        del args.mm_shm_cache_buffer_name  # random
        return {name: repr(value) for name, value in vars(args).items()}

    assert zygote.run(options) == zygote.run(options, {"VLLM_PLUGINS": "ds4_sim"})


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        (["--grpc", "--api-key=k"], {}, "--grpc"),
        ([], {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_API_KEY": "k"}, "VLLM_USE_RUST_FRONTEND=1"),
    ],
)
def test_a_key_that_cannot_be_enforced_is_refused(zygote, checkpoint, flags, env, named):
    folder = checkpoint()
    with pytest.raises(RankError, match=f"with {named}, vLLM would answer some requests without"):
        zygote.run(lambda: bool(parsed(folder, *flags)), env)


def test_a_route_that_vllm_adds_later_needs_the_key(zygote, checkpoint):
    folder = checkpoint()

    def statuses():
        from starlette.testclient import TestClient
        from starlette.websockets import WebSocketDisconnect
        from vllm.entrypoints.launchers.app import build_app

        origins = ("--allowed-origins", '["http://page.test"]')
        args, config = parsed(
            folder, "--api-key", "first", "second", "--root-path", "/proxy", *origins
        )
        app = build_app(args, ("generate",), config.model_config)
        for path in ("/novelty", "/health/novelty", "/healthy"):
            app.add_api_route(path, lambda: "open", methods=["GET", "OPTIONS"])
        app.add_api_websocket_route("/socket", lambda: None)
        client = TestClient(app)
        with pytest.raises(WebSocketDisconnect) as denied, client.websocket_connect("/socket"):
            pass
        preflight = {"Origin": "http://page.test", "Access-Control-Request-Method": "GET"}
        assert client.options("/novelty", headers=preflight).text != '"open"'
        closed = [
            denied.value,
            *map(client.get, ("/novelty", "/proxy/novelty", "/health/novelty", "/healthy")),
            client.get("/novelty", headers={"Authorization": "Bearer third"}),
            client.options("/novelty"),
        ]
        passed = [
            client.get("/novelty", headers={"Authorization": "Bearer second"}),
            client.options("/novelty", headers=preflight),
            client.get("/proxy/metrics"),
        ]
        return [{reply.status_code for reply in replies} for replies in (closed, passed)]

    assert zygote.run(statuses) == [{401}, {200}]


def prepare(folder, thinking, tools):
    from vllm.parser.parser_manager import ParserManager
    from vllm.plugins import load_general_plugins
    from vllm.tokenizers.deepseek_v4 import DeepseekV4Tokenizer

    load_general_plugins()
    tokenizer = DeepseekV4Tokenizer.from_pretrained(str(folder))
    kind = ParserManager.get_parser(V4 if tools else None, V4, enable_auto_tools=tools)
    return tokenizer, lambda: kind(tokenizer, chat_template_kwargs={"thinking": thinking})


def contents(folder, answer, thinking, tools, stride):
    """What a reply's content is, whole and streamed `stride` tokens at a time."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    tokenizer, new_parser = prepare(folder, thinking, tools)
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "?"}])
    prompt = tokenizer.apply_chat_template(request.messages, thinking=thinking)
    text = "x</think>" * thinking + answer
    ids, parser, streamed = tokenizer.encode(text, add_special_tokens=False), new_parser(), ""
    for start in range(0, len(ids), stride):
        some, last = ids[start : start + stride], start + stride >= len(ids)
        delta = parser.parse_delta(tokenizer.decode(some), some, request, prompt, finished=last)
        streamed += (delta and delta.content) or ""
    return new_parser().parse(text, request, tools)[1], streamed


PIECES = st.sampled_from(["<think>", "</think>", "<", "</", "think>", "a", '"', "b c", "\n"])


def test_think_tags_in_an_answer_stay_there(zygote, checkpoint):
    folder = checkpoint()

    def check():
        @settings(max_examples=120, derandomize=True, database=None, deadline=None)
        @given(
            st.lists(PIECES, min_size=1, max_size=6),
            st.booleans(),
            st.booleans(),
            st.integers(1, 6),
        )
        def stays(pieces, thinking, tools, stride):
            answer = "".join(pieces).strip() or "a"
            assert contents(folder, answer, thinking, tools, stride) == (answer, answer)

        stays()

    zygote.run(check)


def test_vllm_alone_still_cuts_the_answer(zygote, checkpoint):
    folder, answer = checkpoint(), 'if "<think>" in s:'
    found = zygote.run(lambda: contents(folder, answer, True, True, 1), {"VLLM_PLUGINS": "ds4_sim"})
    assert found == ('if "', 'if "')


def test_the_answer_stays_whole_on_a_vllm_that_has_the_fix_too(zygote, checkpoint):
    """With thinking on, it has no way from the answer back to the reasoning."""
    folder, answer = checkpoint(), "a <think> b </think> c"

    def on_a_patched_vllm():
        from vllm.parser.deepseek_v4 import DeepSeekV4Parser, ParserState

        del DeepSeekV4Parser.parser_config(thinking=True).transitions[
            ParserState.CONTENT, "THINK_START"
        ]
        return contents(folder, answer, True, True, 1)

    assert zygote.run(on_a_patched_vllm) == (answer, answer)


def test_a_completion_is_constrained_at_once_unless_its_prompt_opens_reasoning(zygote, checkpoint):
    folder = checkpoint()
    expected = {
        "Yes or no?": True,
        'Is "<think>" a tag?': True,
        f"?{ASSISTANT}</think>": True,
        f"?{ASSISTANT}<think>": False,
        f"?{ASSISTANT}<think>Let me see": False,
        f"?{ASSISTANT}<think>Seen.</think>": True,
    }

    def constrained():
        from vllm.reasoning import ReasoningParserManager

        tokenizer, _ = prepare(folder, True, False)
        parser = ReasoningParserManager.get_reasoning_parser(V4)(tokenizer=tokenizer)
        return {prompt: parser.is_reasoning_end(tokenizer.encode(prompt)) for prompt in expected}

    assert zygote.run(constrained) == expected
