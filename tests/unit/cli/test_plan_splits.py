"""`plan --gpus N`: every split of the GPUs, a recommendation, and a profile that launches it."""

import json
import subprocess

import pytest

from tests.support.checkpoint.commands import run
from tests.support.launch.commands import COMMAND, environment, flag, launch, nvidia_smi
from tests.support.rehearsal.commands import planned
from vllm_ds4_overlay.models import RELEASES
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH

LIMITS = ("max_num_batched_tokens", "max_num_seqs", "max_model_len")


def plan(*arguments, **env):
    return json.loads(run("plan", *arguments, "--json", **env).stdout)


def shape(one):
    return one["tp"], one["pp"], one["draft"]


@pytest.mark.parametrize(
    ("gpu", "count", "expected"),
    [
        ("rtxpro6000", 3, (3, 1, "dspark")),
        ("rtx5090", 6, (2, 3, "dspark")),
        ("rtx3090", 8, (8, 1, None)),
        ("spark", 3, (3, 1, "dspark")),
    ],
)
def test_the_widest_split_that_clearly_fits_is_written_as_a_profile(
    tmp_path, monkeypatch, gpu, count, expected
):
    monkeypatch.delenv("VLLM_HOST_IP")  # the suite's own, which a node's address would replace
    answer = plan("--gpu", gpu, "--gpus", count, "--write-profile", tmp_path / "mine.env")
    best, rows = answer["recommended"], answer["plans"]
    assert shape(best) == expected and best["fits"] and not best["marginal"]
    assert [one["tp"] for one in rows] == [n for n in range(count, 0, -1) if count % n == 0]
    assert len({tuple(one[key] for key in LIMITS) for one in (best, *rows)}) == 1
    nodes = launch(tmp_path / "mine.env").nodes
    assert len(nodes) == (count if gpu == "spark" else 1)
    assert flag(nodes[0], "--tensor-parallel-size") == str(best["tp"])
    assert planned(str(tmp_path / "mine.env"), gpu=gpu).kv_tokens == best["kv_tokens"]
    examples = ["192.0.2.x is only an example; give each node's own NODEn_ADDRESS"]
    assert list(launch(tmp_path / "mine.env").warnings) == (examples if gpu == "spark" else [])
    assert best["gpu_memory_utilization"] == (0.8 if gpu == "spark" else 1)


def test_the_text_says_what_is_traded_and_how_many_users_fit():
    text = run("plan", "--gpu", "rtx5090", "--gpus", 6).stdout
    assert max(map(len, text.splitlines())) <= 100
    for said in ("Recommended: TP 2 x PP 3.", "TP 1 x PP 6 holds more", "--draft none, TP 6 fits"):
        assert said in text
    assert "holds 16 users with 32,768 tokens each" in text


def test_more_gpus_never_look_like_less_room():
    rows = [one for one in plan("--gpu", "h100")["plans"] if one["fits"]]
    tokens = [one["kv_tokens"] for one in rows]
    assert len(tokens) > 4 and tokens == sorted(tokens)


def test_with_no_card_named_it_plans_for_this_hosts(tmp_path):
    path = nvidia_smi(tmp_path, [81920, 81920, 49140, 49140], capability="8.0")
    best = plan(PATH=path)["recommended"]
    assert [rank["card_bytes"] >> 20 for rank in best["ranks"]] == [81320, 81320, 48540, 48540]
    assert len(plan(PATH=path, CUDA_VISIBLE_DEVICES="0,1,2")["recommended"]["ranks"]) == 3
    none = run(
        "plan", "--write-profile", tmp_path / "never.env", PATH=path, CUDA_VISIBLE_DEVICES=""
    )
    assert none.returncode == 2 and "shows no GPU on this host" in none.stderr
    old = run("plan", PATH=nvidia_smi(tmp_path, [81920] * 4, capability="7.5"))
    assert old.returncode == 2 and "no DeepSeek V4 attention kernel" in old.stderr


def test_a_displays_card_is_left_out_and_the_profile_names_the_others(tmp_path):
    path, profile = nvidia_smi(tmp_path, [4096, 97887, 97887, 97887]), tmp_path / "mine.env"
    done = run("plan", "--write-profile", profile, PATH=path)
    assert "GPU 0 (NVIDIA Card) is left out" in done.stderr and "Recommended: TP 3." in done.stdout
    assert launch(profile).nodes[0].env["CUDA_VISIBLE_DEVICES"] == "1,2,3"


def test_the_advice_names_the_fewest_gpus_that_would_do():
    advice = [one["change"] for one in plan("--gpu", "5090", "--gpus", 5)["alternatives"]]
    assert "6 GPUs of 31.4 GiB (TP 6) and no draft" in advice


def test_nothing_is_written_for_gpus_that_are_too_few(tmp_path):
    done = run("plan", "--gpu", "rtx3090", "--gpus", 4, "--write-profile", tmp_path / "mine.env")
    assert done.returncode == 1 and "No split" in done.stdout and "What would fit" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "env", "said"),
    [
        ("--gpu rtx3090 --tp 8 --moe-backend b12x-a16", {}, "b12x has no kernel"),
        ("--gpu h200 --gpus 4 --moe-backend deep_gemm_mega_moe", {}, "--enable-expert-parallel"),
        ("v4.1-flash --gpu rtxpro6000 --tp 5 --moe-backend humming", {}, "not verified with"),
        ("--gpu h200 --tp 3", {"VLLM_USE_DEEP_GEMM": "0"}, "nothing was written"),
    ],
)
def test_nothing_is_written_that_would_not_start(tmp_path, words, env, said):
    done = run("plan", *words.split(), "--write-profile", tmp_path / "mine.env", **env)
    assert done.returncode == 2 and said in done.stderr and not list(tmp_path.iterdir())


def test_a_profile_is_private_and_names_no_chip_that_was_only_assumed(tmp_path):
    words = ("--gpu-memory", "178GiB", "--tp", 2, "--moe-backend", "flashinfer_trtllm")
    assert run("plan", *words, "--write-profile", path := tmp_path / "mine.env").returncode == 0
    assert path.stat().st_mode & 0o777 == 0o600 and launch(path).deployment.named_chip is None


def test_a_write_that_fails_leaves_no_file(tmp_path):
    words = [COMMAND, "plan", "--gpu", "h200", "--tp", "3", "--write-profile", tmp_path / "a.env"]
    no_room = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh", *words]
    env = environment(PYTHONDONTWRITEBYTECODE="1")
    done = subprocess.run(no_room, env=env, capture_output=True, text=True)
    assert done.returncode == 2 and "File too large" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["my models", "it's $HOME #1", 'a"b`c`\\n', "模型"])
def test_a_folders_name_stays_text_and_no_file_is_replaced(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    (folder / "config.json").write_text(json.dumps(RELEASES[FLASH]))
    words = ("plan", folder, "--gpu", "h200", "--tp", 3, "--write-profile", tmp_path / "mine.env")
    assert run(*words).returncode == 0
    assert launch(tmp_path / "mine.env").nodes[0].argv[2] == str(folder)
    (tmp_path / "mine.env").write_text("mine")
    assert run(*words).returncode == 2 and (tmp_path / "mine.env").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--gpu h100 --gpus 4 --tp 4", "drop it, or --tp"),
        ("v4.1-flash --gpu spark --gpus 8", "needs host memory beside the GPU's"),
        ("v4.1-flash --gpu h100 --tp 5 --moe-backend deep_gemm", "the MoE backend deep_gemm"),
        ("--gpus 3 --gpu-memory 96G,96G", "say what the 3 GPUs are"),
        ("--gpu h100 --write-profile never.env", "needs --gpu NAME, with --gpus N"),
    ],
)
def test_an_unclear_question_is_refused(words, said):
    done = run("plan", *words.split())
    assert done.returncode == 2 and said in done.stderr


def test_a_chip_is_given_as_a_compute_capability():
    done = run("serve", "8x-24gb", "CARD_CHIP=ampere", "--dry-run")
    assert done.returncode == 2 and "such as 8.6" in done.stderr
