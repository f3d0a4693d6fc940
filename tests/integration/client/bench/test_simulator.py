"""Every command against a real `vllm serve` at TP3, under the simulator."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.support import ROOT
from tests.support.bench.commands import bench, check
from tests.support.serve.fixtures import serve  # noqa: F401
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.client.check.logprobs import TEXTS
from vllm_ds4_overlay.client.check.replies import LITERAL, TOOL
from vllm_ds4_overlay.client.prompts import CODING_TASK, essay
from vllm_ds4_overlay.lab.demo.run import speculative_flags

pytestmark = pytest.mark.serve

PARSERS = [
    *(
        f"--{name}=deepseek_v4"
        for name in ("tokenizer-mode", "tool-call-parser", "reasoning-parser")
    ),
    "--enable-auto-tool-choice",
]
CALL = (
    '\n\n<|tool_calls>\n<|invoke name="multiply">\n'
    '<|parameter name="a" string="false">17</|parameter>\n'
    '<|parameter name="b" string="false">23</|parameter>\n</|invoke>\n</|tool_calls>'
).replace("|", "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}")
END_OF_TEXT, VOCABULARY = 1, 640


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    """Spare ids spell a whole tool call, the long lines of DeepSeek's template, and words.

    A bias can then make random weights say the call, and no prompt takes a thousand bytes.
    """
    from vllm.tokenizers.deepseek_v4_encoding import encode_messages

    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("phrases") / "tiny")
    messages = [{"role": "system", "tools": [TOOL]}, {"role": "user", "content": "?"}]
    lines = encode_messages(messages, "thinking", reasoning_effort="high").splitlines()[:-1]
    lines[0] = lines[0].split(">", 1)[1]  # after the start token
    phrases = [CALL, *dict.fromkeys(line for line in lines if len(line) > 20)]
    prose = " ".join([*TEXTS, CODING_TASK, *map(essay, range(4))])
    phrases += dict.fromkeys(re.findall(" ?[A-Za-z]{2,}", prose))
    document = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    for phrase, spare in zip(phrases, sorted(vocabulary, key=vocabulary.get)[::-1], strict=False):
        vocabulary[phrase] = vocabulary.pop(spare)
    tokenizer = Tokenizer.from_str(json.dumps(document))
    tokenizer.add_tokens(phrases)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def token(model, text):
    return Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id(text)


def url(server):
    return str(server.client.base_url)


@pytest.fixture(scope="module")
def at_tp1(model, serve):  # noqa: F811
    """What is wanted of one rank with a draft. It stops before the other server starts."""
    with serve(model, 1, "sm120", [*PARSERS, *speculative_flags(Draft.MTP)]) as server:
        recording = model.parent / "tp1.json"
        recorded = check(url(server), "--context 48 --max-tokens 4 --record", recording)
        assert recorded.status == 0, recorded.out
        return recording, check(url(server), "--only draft --max-tokens 4")


@pytest.fixture(scope="module")
def server(model, at_tp1, serve):  # noqa: F811
    flags = [*PARSERS, "--worker-extension-cls", "tests.support.bench.shard_faults.ShardFaults"]
    env = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)}
    with serve(model, 3, "sm120", flags, env) as server:
        yield server


def test_a_random_draft_fails_with_its_acceptance_by_position(at_tp1):
    (found,) = at_tp1[1].json["checks"]
    assert found["status"] == "fail" and "/0% by position" in found["detail"]


def test_tp3_agrees_with_tp1(server, at_tp1):
    done = check(url(server), "--against", at_tp1[0])
    print(done.json["checks"][0]["detail"])
    assert done.statuses == {"against": "pass"}, done.out


def test_a_server_that_leaves_the_recorded_tokens_is_put_back_on_them(server, model):
    """The recording takes the second likeliest first token, and the steps that follow from it."""
    recording = json.loads((model.parent / "tp1.json").read_text())
    passage = recording["passages"][-1]
    scores = passage["scores"]
    second = sorted(top := scores["top_logprobs"][0], key=top.get)[-2]
    request = {"model": "tiny", "prompt": passage["text"]}
    prompt = server.client.post("/tokenize", json=request).json()["tokens"]
    rest = server.complete([*prompt, int(second.removeprefix("token_id:"))], 3, logprobs=5)
    scores["tokens"] = [second, *(f"token_id:{id_}" for id_ in rest.tokens)]
    scores["top_logprobs"][1:] = [
        {f"token_id:{id_}": value for id_, value in row.items()} for row in rest.logprobs
    ]
    Path("r").write_text(json.dumps(recording | {"passages": [passage]}))
    done = check(url(server), "--against r")
    assert done.status == 0 and re.search(r"alone, .*? decode differs by \S+ over 2 ", done.out)


def test_a_planted_shard_fault_disagrees_with_tp1(server, at_tp1):
    planted = server.client.post("/collective_rpc", json={"method": "plant"})
    try:
        assert any(map(int, planted.json()["results"]))
        done = check(url(server), "--against", at_tp1[0])
    finally:
        server.client.post("/collective_rpc", json={"method": "mend"}).raise_for_status()
    print(done.json["checks"][0]["detail"])
    assert done.statuses == {"against": "fail"} and "differs by" in done.out


def test_session_a_is_still_cached_after_b(server):
    done = check(url(server), "--only sessions --context 275 --max-tokens 1")
    assert done.statuses == {"session-recall": "fail", "session-cache": "pass"}
    assert "A2 reused 256 of" in done.out and "A3 reused 256 of" in done.out


# The long batch sends every form of request that the others do: greedy, sampled, and a count.
@pytest.mark.parametrize(
    "names", ["long-batch", pytest.param("long-reply,sampled,batch", marks=pytest.mark.thorough)]
)
def test_vllm_takes_the_counting_requests_and_random_weights_fail_them(server, names):
    done = check(url(server), f"--only {names} --context 200 --max-tokens 2")
    assert done.statuses == dict.fromkeys(names.split(","), "fail")
    # A request that vLLM refused would fail with its status, and with no count of its prompt.
    for found in done.json["checks"]:
        assert re.search(r"(greedy|sampled), after \d+ tokens: ", found["detail"])


def test_tool_calls_come_back_structured(server, model):
    steering = {"logit_bias": {token(model, CALL): 50, END_OF_TEXT: 100}, "min_tokens": 1}
    done = check(
        url(server), "--only tools,auto-tools --max-tokens 3 --extra-body", json.dumps(steering)
    )
    assert done.statuses == {"tools": "pass", "auto-tools": "pass"}, done.out


def saying(model, answer):
    """One token of reasoning, then the answer, with any tag in it spelled out."""
    return {
        "thinking_token_budget": 1,
        "structured_outputs": {"choice": [answer]},
        "logit_bias": {token(model, "x"): 100, token(model, "<think>"): -100},
        "max_tokens": 24,
    }


def test_reasoning_comes_back_apart(server, model):
    done = check(url(server), "--only reasoning --extra-body", json.dumps(saying(model, "391")))
    assert done.statuses == {"reasoning": "pass"}, done.out


def test_a_literal_think_stays_in_the_answer(server, model):
    steering = json.dumps(saying(model, LITERAL))
    done = check(url(server), "--only literal-think --extra-body", steering)
    assert done.statuses == {"literal-think": "pass"}, done.out


def test_top_p_sampling_never_picks_a_padded_id(server):
    """So hot that the 128 padded ids of 768 would take a sixth of the 64 picks."""
    request = {"model": "tiny", "prompt": [5], "n": 4, "max_tokens": 16, "ignore_eos": True}
    request |= {"temperature": 2, "top_p": 0.95, "seed": 0, "return_token_ids": True}
    choices = server.client.post("/v1/completions", json=request).json()["choices"]
    picked = [id_ for choice in choices for id_ in choice["token_ids"]]
    assert len(picked) == 64 and 512 <= max(picked) < VOCABULARY


@pytest.mark.parametrize(
    "line",
    [
        "tg --max-tokens 4",
        "coding --repeats 1 --max-tokens 4",
        "prefill --contexts 48 --repeats 1",
        "decode --contexts 0 --concurrency 2 --warmup 0 --repeats 1 --window 1",
    ],
)
def test_every_kind_measures_it(server, line):
    letters_only = json.dumps({"allowed_token_ids": list(range(71, 97))})
    done = bench(url(server), line, "--server-log", server.log_path, "--extra-body", letters_only)
    # The simulator's speed follows the machine's load, so its samples may be out of line.
    assert done.json["complete"] and {rule for rules in done.rules for rule in rules} <= {"outlier"}
    assert all(s.get("decode_tok_s") or s["prefill_tok_s"] for s in done.samples)
    facts = done.json["server"]
    assert facts["target_plan"].startswith("TP 3") and "3 ranks" in facts["routes"]
    assert facts["version"] and facts["host"] and facts["device"] == "cpu"


def test_token_counts_agree_with_vllm_bench_serve(server, model):
    ours = bench(
        url(server), "coding --repeats 1 --max-tokens 5 --extra-body", '{"ignore_eos":true}'
    )
    turns = [{"value": ours.json["settings"]["prompt"]}, {"value": "unused"}]
    Path("task.json").write_text(json.dumps([{"conversations": turns}]))
    line = (
        f"bench serve --base-url {url(server)} --model tiny --tokenizer {model} --ignore-eos "
        "--backend openai-chat --endpoint /v1/chat/completions --num-prompts 1 --save-result "
        "--dataset-name sharegpt --dataset-path task.json --sharegpt-output-len 5 "
        "--result-filename theirs.json"
    )
    subprocess.run([Path(sys.executable).with_name("vllm"), *line.split()], check=True)
    theirs, (sample,) = json.loads(Path("theirs.json").read_text()), ours.samples
    assert sample["completion_tokens"] == theirs["total_output_tokens"] == 5
    assert sample["prompt_tokens"] == theirs["total_input_tokens"]
