"""Every kind against llama.cpp's server, with a tiny random model. Needs `pip install gguf`."""

import shutil
import socket
import subprocess

import numpy as np
import pytest

from tests.support.bench.commands import bench, check

pytestmark = [
    pytest.mark.external,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH"),
]
WIDTH, LAYERS = 256, 4


def write_model(path):
    gguf = pytest.importorskip("gguf")
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}
    kinds |= dict.fromkeys("\N{LOWER ONE EIGHTH BLOCK}abcdefghijklmnopqrstuvwxyz", 1)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * len(kinds))
    generator = np.random.default_rng(0)

    def matrix(rows):
        return generator.normal(0, WIDTH**-0.5, (rows, WIDTH)).astype(np.float32)

    # Only letters are likely: random bytes are not UTF-8, and llama.cpp refuses to send them.
    embedding, head = matrix(len(kinds)), matrix(len(kinds))
    embedding[:, 0], head[:, 0] = 8, [1 if kind == 1 else -1 for kind in kinds.values()]
    tensors = {"token_embd": embedding, "output": head, "output_norm": np.ones(WIDTH, np.float32)}
    for layer in range(LAYERS):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}"] = matrix(WIDTH) / 4
        for name in ("attn_norm", "ffn_norm"):
            tensors[f"blk.{layer}.{name}"] = tensors["output_norm"]
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = tmp_path_factory.mktemp("llama") / "tiny.gguf"
    write_model(model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --ctx-size 8192 --parallel 2 --threads 1 --metrics"
    command = ["llama-server", "--model", model, "--chat-template", "chatml", *flags.split()]
    with subprocess.Popen(command) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def measured(url, line):
    done = bench(url, f"{line} --wait 60")
    assert done.json["complete"], done.out
    assert {rule for rules in done.rules for rule in rules} <= {"outlier"}, done.out
    return done


def test_tg_reuses_the_conversation(url):
    for sample in measured(url, "tg --context 512").samples:
        assert sample["completion_tokens"] == 256 and sample["cached_tokens"] > 480


def test_prefill_is_sized_without_a_tokenize_endpoint(url):
    for sample in measured(url, "prefill --contexts 512,2k --repeats 2").samples:
        assert sample["prompt_tokens"] == pytest.approx(sample["context"], rel=0.05)


def test_coding(url):
    assert len(measured(url, "coding --repeats 3 --max-tokens 200").samples) == 3


def test_decode_marks_more_streams_than_slots(url):
    line = "decode --contexts 0 --concurrency 2,4 --window 2 --warmup 0 --repeats 1"
    cells = measured(url, f"{line} --max-tokens 1000").json["cells"]
    assert [cell["capacity_limited"] for cell in cells] == [False, True]


def test_check_fails_random_weights_and_sees_their_cache(url):
    done = check(url, "--only answers,sessions --context 1k --max-tokens 8 --wait 60")
    assert done.statuses == {"answers": "fail", "session-recall": "fail", "session-cache": "pass"}
