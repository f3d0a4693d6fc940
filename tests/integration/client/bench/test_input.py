"""Bad input gets a short error, and costs nothing."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.bench.commands import cli
from tests.unit.client.bench.test_compare import save
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.values import LONGEST, read_length
from vllm_ds4_overlay.client import arguments, prompts
from vllm_ds4_overlay.client.endpoint import base_url


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench tg", "--url"),
        ("bench tg --url ftp://127.0.0.1", "must look like"),
        ("bench tg --url http://me:secret@127.0.0.1", "--api-key"),
        ("bench tg --url {url}/nowhere", "not an OpenAI API"),
        ("bench tg --url {url} --model other", "serves fake"),
        ("bench tg --url {url} --context 8k", "takes 4,096"),
        ("bench tg --url {url} --context lots", "--context takes"),
        ("bench tg --url {url} --settle inf", "finite"),
        ("bench tg --url {url} --extra-body [1]", "JSON object"),
        ("bench tg --url {url} --label a=\udcff", "UTF-8"),
        ("bench tg --url {url} --label power", "NAME=VALUE"),
        ("bench tg --url {url} --set TP=3", "needs --profile"),
        ("bench tg --url {url} --server-log missing", "No such file"),
        ("bench tg --url {url} --server-log .", "not a file"),
        ("bench tg --url {url} -o tg/new", "cannot write"),
        ("bench tg --url {url} -o tg", "exists"),
        ("bench tg --url {url} -o missing/new", "not a writable folder"),
        ("bench decode --url {url} --concurrency 0", "--concurrency takes"),
        ("bench decode --url {url} --contexts 8k,1,000", "commas separate"),
        ("bench prefill --url {url} --contexts 99m", "--contexts takes"),
        ("bench compare tg coding", "different protocols"),
        ("bench compare tg missing", "cannot read"),
        ("bench compare tg cut", "cannot read"),
        ("bench compare tg list", "is not a result"),
        ("bench compare tg huge", "out of range"),
        ("bench compare tg future", "newer format"),
        ("bench report tg -o coding", "exists"),
        ("check --url {url} --only spelling", "choose from"),
        ("check --url {url} --against tg", "check --record"),
        ("check --url {url} --record tg", "exists"),
        ("client opencode simulator MODEL=m --context 1m", "MAX_MODEL_LEN"),
        ("client opencode simulator MODEL=m --small-model qwen", "PROVIDER/MODEL"),
    ],
)
def test_bad_input_is_refused_before_any_work(serve, line, words):
    save("tg", [100])
    save("coding", [100], kind="coding")
    Path("cut").write_text(Path("tg").read_text()[:50])
    Path("future").write_text(Path("tg").read_text().replace('"version": 1', '"version": 2'))
    Path("huge").write_text('{"metadata": {}, "prefill": {"8": {"tok_per_sec": 1e308}}}')
    Path("list").write_text("[]")
    before = {path: path.read_text() for path in Path().iterdir()}
    server = serve(max_model_len=4096)
    done = cli(line.format(url=server.url))
    assert (done.status, done.out) == (2, "") and words in done.err
    assert len(done.err.splitlines()) <= 2 and "secret" not in done.err
    assert not server.requests and before == {path: path.read_text() for path in Path().iterdir()}


def test_a_missing_key_is_named(serve):
    done = cli(f"check --url {serve(key='k').url}")
    assert done.status == 2 and "VLLM_API_KEY" in done.err


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = cli(f"bench tg --wait 0 --url 127.0.0.1:{unheard.getsockname()[1]}")
    assert done.status == 1 and "is not ready" in done.err and not list(Path().iterdir())


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_may_be_written_as_clients_write_it(ending):
    assert base_url(f"localhost:8000/llm{ending}") == "http://localhost:8000/llm"


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("100,000", [100_000]),
        ("1,048,576", [1 << 20]),
        ("32,768", [32768]),
        ("100_000,8k", [8192, 100_000]),
        ("8k, 100,000", [8192, 100_000]),
        ("0,128", [0, 128]),
        ("128,512", [128, 512]),
        ("64,512", [64, 512]),
        ("1,16,64", [1, 16, 64]),
    ],
)
def test_a_comma_groups_digits_or_separates_values(text, values):
    assert arguments.counts(text, "--contexts") == values


@given(st.integers(1, LONGEST), st.sampled_from(["{}", "{:,}", "{:_}"]))
def test_a_length_is_written_as_in_a_profile(tokens, form):
    text = form.format(tokens)
    assert arguments.count(text, "--context") == read_length(text) == tokens


@pytest.mark.parametrize(
    ("item", "num", "words"),
    [
        ("[]", 12_000_000, "is over"),
        ("[]", 10_000_000, "more values"),
        ("{}", 99_000, "is not a result"),
        ("0", 999_000, "is not a result"),
    ],
)
def test_a_huge_file_gets_one_line_within_two_gigabytes(item, num, words):
    Path("a").write_text('{"metadata": {}, "results": [' + f"{item}," * num + "0]}")
    capped = ["sh", "-c", 'ulimit -v 2000000; exec "$@"', "sh"]
    program = Path(sys.executable).with_name("vllm-ds4")
    done = subprocess.run([*capped, program, "bench", "compare", "a", "a"], capture_output=True)
    Path("a").unlink()
    [line] = done.stderr.decode().splitlines()
    assert done.returncode == 2 and words in line


@given(st.text("0123456789kKmM,. -\N{SUPERSCRIPT TWO}"))
def test_any_list_of_counts_is_read_or_refused(text):
    try:
        values = arguments.counts(text, "--contexts")
    except BadInputError as error:
        assert "--contexts" in str(error)
    else:
        assert arguments.counts(",".join(map(str, values)), "--contexts") == values


@given(st.integers(0, 1000), st.text())
def test_filler_has_the_words_asked_for_and_every_round_is_as_long(words, seed):
    assert len(prompts.filler(words, seed).split()) == words
    size = len(prompts.WORDS)
    assert len(prompts.filler(3 * size, seed)) == 3 * len(prompts.filler(size, "other"))
