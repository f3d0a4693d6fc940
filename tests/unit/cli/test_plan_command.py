import json
import subprocess
import sys

import pytest

from tests.support.checkpoint.commands import run
from tests.support.launch.commands import launch
from tests.support.real_data import GIB_PER_RANK_0731, config_folder, needs_real_data
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.models import RELEASES
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH_0731

CONFIG = json.dumps(RELEASES[FLASH_0731]).encode()


def plan(*arguments, **env):
    env = {"CUDA_VISIBLE_DEVICES": ""} | env  # or it would plan for this host's GPUs
    return json.loads(run("plan", *arguments, "--json", **env).stdout)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("rotated", []),
        ("padded 128", ["--layout", "padded"]),
        ("rotated", ["--moe-backend", "b12x-a16"]),
        ("padded 128", ["--moe-backend", "b12x-a16", "--layout", "padded"]),
    ],
)
def test_sizes_2_to_8_are_compared_with_the_weights_worked_out_apart(column, options):
    plans = {one["tp"]: one for one in plan("DeepSeek-V4-Flash-0731", *options)["plans"]}
    assert list(plans) == [2, 3, 4, 5, 6, 7, 8]
    for tp, expected in GIB_PER_RANK_0731.items():
        fullest = max(rank["weight_bytes"] for rank in plans[tp]["ranks"])
        assert round(fullest / GIB, 2) == expected[column]


def test_a_plan_loads_neither_torch_nor_vllm():
    code = "from vllm_ds4_overlay.cli.main import main; main()"
    words = [sys.executable, "-X", "importtime", "-c", code, "plan", "--gpu", "h200", "--gpus", "4"]
    imports = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded and not loaded & {"torch", "vllm", "numpy"}


def test_five_24_gb_cards_get_an_honest_no():
    done = run("plan", "flash-0731", "--tp", 5, "--gpu-memory", "24GB")
    assert done.returncode == 1
    assert "Does not fit: the tightest GPU is 12.36 GiB short" in done.stdout
    assert "8 GPUs of 24 GiB" in done.stdout and "5 GPUs of 37 GiB" in done.stdout
    assert done.stdout.count("#!") == 5  # each bar runs past the end of its card


def test_a_fit_within_the_estimates_error_is_called_marginal():
    words = [
        "flash-0731",
        "--tp",
        "3",
        "--max-model-len",
        "128K",
        "--max-num-batched-tokens",
        "512",
    ]
    roomy = json.loads(run("plan", *words, "--gpu", "rtxpro6000", "--json").stdout)
    rank = min(roomy["ranks"], key=lambda rank: rank["room_bytes"])
    exact = rank["card_bytes"] - rank["room_bytes"] + rank["request_bytes"]
    words += ["--max-num-seqs", str(roomy["max_num_seqs"]), "--gpu-memory"]
    for spare, status, marginal in [(-4, 1, False), (-1, 1, True), (1, 0, True), (4, 0, False)]:
        done = run("plan", *words, str(exact + spare * GIB // 4))
        assert (done.returncode, "marginal" in done.stdout.lower()) == (status, marginal)


def test_the_keys_that_plan_prints_give_serve_the_same_split():
    cards = "96GiB,64GiB,32GiB"
    done = run("plan", "flash-0731", "--tp", 1, "--pp", 3, "--gpu-memory", cards)
    *keys, layers = done.stdout.partition("Fits with ")[2].partition(".\n")[0].split()
    found = launch("7x-32gb", "TP=1", "PP=3", f"CARD_MEMORY={cards}", "GPU_MEM=", "GRAPH=", *keys)
    assert layers == f"PP_LAYERS={found.nodes[0].env['VLLM_PP_LAYER_PARTITION']}"
    assert (done.returncode, found.warnings) == (0, ())


def test_a_folder_with_only_a_config_is_planned_with_its_draft(tmp_path):
    (tmp_path / "config.json").write_bytes(CONFIG)
    drafted, bare = plan(tmp_path, "--tp", 3), plan(tmp_path, "--tp", 3, "--draft", "none")
    assert (drafted["draft"], bare["draft"], drafted["virtual"]["heads"]) == ("dspark", None, 72)
    saved = drafted["ranks"][0]["weight_bytes"] - bare["ranks"][0]["weight_bytes"]
    assert 3 * GIB < saved < 4 * GIB


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "No such file"),
        (CONFIG[:-9], "is not JSON"),
        (b"[" * 100000, "is not JSON"),
        (b"[]", "JSON object"),
        (b" " * (5 << 20), "over 4 MiB"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"architectures": ["DeepseekV41ForCausalLM"]}', "num_hidden_layers must be"),
    ],
    ids=["absent", "cut", "nested", "list", "large", "pointer", "V4.1"],
)
def test_a_bad_config_is_refused(tmp_path, content, said):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    done = run("plan", tmp_path, "--tp", 3, "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert said in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("DeepSeek-V4-Flsh", "Did you mean DeepSeek-V4-Flash?"),
        ("flash-0731 --draft mtp", "use --draft dspark"),
        ("flash --gpu-memory 96", "with its unit"),
        ("flash --tp 3 --gpu-memory 96G,96G", "2 memory sizes for 3 GPUs"),
        ("flash --moe-backend b13x", "not a MoE backend"),
        ("flash --tp 3 --moe-backend lucifer-cutlass --layout rotated", "lockstep"),
        ("flash --max-model-len 2M", "longest sequence is 1048576"),
    ],
)
def test_a_bad_option_is_refused(words, said):
    done = run("plan", *words.split())
    assert done.returncode == 2 and said in done.stderr


@needs_real_data
def test_every_real_config_of_the_family_is_answered():
    for folder in config_folder("").iterdir():
        done = run("plan", folder, "--tp", 6, "--gpu-memory", "192GiB")
        assert done.returncode == 0, (folder, done.stderr)
