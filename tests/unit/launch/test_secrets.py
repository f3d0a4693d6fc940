import json
import time
from urllib.parse import quote

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from vllm_ds4_overlay.base.secrets import is_secret, redact, secrets_in

SECRET = "s3cret-value"
COMMANDS = [
    ["--api-key", "first", SECRET],
    [f"--api_key={SECRET}"],
    ["--api", SECRET],
    [f"HF_TOKEN={SECRET}"],
    [f"EXTRA_ARGS=--seed 1 --api-key {SECRET} --port 9"],
    [f"EXTRA_ARGS=--hf-token='{SECRET}'"],
    ["--otlp-traces-endpoint", f"https://me:{SECRET}@127.0.0.1/v1"],
    [f"HTTPS_PROXY=me:{SECRET}@127.0.0.1:9"],
    [f"https://127.0.0.1/v1?a=1&access_token={SECRET}&b=2"],
    ["--kv-transfer-config", json.dumps({"extra": {"password": SECRET}})],
    ["--kv-transfer-config.extra.secretAccessKey", SECRET],
    ["sh", "-c", f"VLLM_API_KEY={SECRET} vllm serve"],
    ["-H", f"Authorization: Bearer {SECRET}"],
]


@pytest.mark.parametrize("words", COMMANDS, ids=range(len(COMMANDS)))
def test_a_secret_is_found_wherever_a_command_holds_it(words):
    assert any(found.removeprefix("me:").strip("'") == SECRET for found in secrets_in(words))
    assert SECRET not in redact(" ".join(words), secrets_in(words))


def test_a_command_without_a_secret_is_left_alone():
    words = [
        *("ALLOW_NO_KEY=1", "NODE1_SSH=ssh://me@box:22", "NODE2_SSH=me@box", "PWD=/x"),
        *("--ssl-keyfile", "/k.pem", "--max-num-batched-tokens", "8192", "--allow-credentials"),
        *("--api-server-count", "2", "--hf-overrides", '{"eos_token": "</s>", "a": "b:c"}'),
        *("HF_HUB_DISABLE_IMPLICIT_TOKEN=1", "https://box/@me", "http://[::1]:80/@me"),
    ]
    assert secrets_in(words) == []
    assert redact(" ".join(words)) == " ".join(words)
    assert not any(is_secret(*word.split("=")) for word in words if "=" in word)


@given(
    secret=st.text(st.sampled_from([*"QZ\"'\\ /+%é"]), min_size=1, max_size=12).map("Q{}Z".format),
    before=st.sampled_from(["", " ", "\x1b[1;32m", "\x1b[m", "\\n", "%20", "="]),
    spelt=st.sampled_from([str, quote, json.dumps, repr]),
)
def test_a_known_secret_is_hidden_however_it_is_escaped(secret, before, spelt):
    hidden = redact(f"a {before}{spelt(secret)} b", [secret])
    assert "Q" not in hidden and "Z" not in hidden and hidden.endswith(" b")


@given(
    password=st.text(st.sampled_from("QZ/+=?#@:1"), max_size=8).map("Q{}Z".format),
    before=st.sampled_from(["https://", "ssh://", "HTTPS_PROXY=http://", "HTTPS_PROXY="]),
)
def test_a_password_in_a_url_is_hidden_whatever_it_holds(password, before):
    assume("://" not in password)
    hidden = redact(f"{before}me:{password}@127.0.0.1:9/v1")
    assert hidden == f"{before}<secret>@127.0.0.1:9/v1"


def test_the_placeholder_in_our_own_advice_is_no_secret():
    assert redact("give KEY=VALUE. API_KEY=VALUE") == "give KEY=VALUE. API_KEY=<secret>"


def test_a_short_secret_garbles_no_other_word():
    assert redact("rank k works", ["k", ""]) == "rank <secret> works"


def test_the_password_of_a_known_url_is_hidden_on_its_own():
    assert redact(f"bad login {SECRET}", [f"http://me:{SECRET}@box"]) == "bad login <secret>"


@pytest.mark.parametrize(
    "unit", ["a", "a=", "a:", '"a":"', "://", "://a:", "=a:/", "--a ", "key=", 'key="a']
)
def test_a_long_line_takes_no_quadratic_time(unit):
    started = time.process_time()
    redact(unit * 50_000, [SECRET])
    assert time.process_time() - started < 5
