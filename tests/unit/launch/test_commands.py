import json
import shlex
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import ROOT
from tests.support.launch.commands import (
    call,
    flag,
    launch,
    nvidia_smi,
    program,
)
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.gpus import Gpu
from vllm_ds4_overlay.launch.agreement import must_match
from vllm_ds4_overlay.launch.command import process_environment
from vllm_ds4_overlay.launch.keys import Settings
from vllm_ds4_overlay.launch.printing import as_shell, fingerprint
from vllm_ds4_overlay.launch.profile import bundled_profiles, load_profile
from vllm_ds4_overlay.models import RELEASES
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH_0731

SECRET = "s3cret-value"
TWO_NODES = "TP=2\nNODE0_ADDRESS=127.0.0.1\nNODE1_ADDRESS=127.0.0.2\n"
with_fixtures = settings(
    max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
SHELL_TEXT = st.text(st.sampled_from([*"ab \t'\"`$(){}[];&|<>*?!#~\\=%é-"]), max_size=12)


@pytest.mark.parametrize(
    ("backend", "moe", "linear", "attention", "a16"),
    [
        ("b12x-a16", "b12x", None, None, "1"),
        ("b12x-a8", "b12x", None, None, None),
        ("b12x-a8-dglin", "b12x", None, None, None),
        ("lucifer-default", None, None, "FLASHINFER_MLA_SPARSE_DSV4", None),
        ("lucifer-cutlass", "flashinfer_cutlass", None, "FLASHINFER_MLA_SPARSE_DSV4", None),
    ],
)
def test_each_backend_names_its_kernels(backend, moe, linear, attention, a16):
    (node,) = launch("3x-rtxpro6000", f"BACKEND={backend}").nodes
    names = [f"--{part}-backend" for part in ("moe", "linear", "attention")]
    assert [flag(node, n) if n in node.argv else None for n in names] == [moe, linear, attention]
    assert node.env.get("VLLM_B12X_MOE_FP4_FORCE_A16") == a16
    draft = flag(node, "--speculative-config")
    assert draft.get("moe_backend") == ("b12x" if moe == "b12x" else None)


def test_a_minimum_of_64kb_means_exactly_that_size():
    env = launch("3x-rtxpro6000", "PCIE_ONESHOT_MIN_SIZE=64KB").nodes[0].env
    assert env["DS4_ALLREDUCE_MIN_SIZE"] == env["DS4_ALLREDUCE_MAX_SIZE"] == "65536"
    assert env["DS4_ALLREDUCE"] == "on"


def test_a_graph_cap_below_the_decode_batch_is_warned_of():
    assert launch("3x-rtxpro6000", "GRAPH=192").warnings == ()
    (warning,) = launch("3x-rtxpro6000", "GRAPH=191").warnings
    assert "64 sequences x (2 draft tokens + 1)" in warning


def test_the_write_ups_10_gib_no_longer_hold_a_million_tokens():
    assert launch("2x-spark").warnings == ()
    (warning,) = launch("2x-spark", "KV_CACHE_MEMORY=10GiB").warnings
    assert "short of one request of 1048576 tokens" in warning


@pytest.mark.parametrize("name", sorted(set(bundled_profiles()) - {"simulator"}))
def test_a_bundled_profile_fits_its_cards_and_is_safe(name):
    found = launch(name)
    assert [w for w in found.warnings if not w.startswith("GRAPH=192")] == []
    assert any("short" in warning for warning in launch(name, "CARD_MEMORY=20GiB").warnings)
    assert flag(found.nodes[0], "--host") == "127.0.0.1"
    for parser in ("--tool-call-parser", "--reasoning-parser", "--tokenizer-mode"):
        assert flag(found.nodes[0], parser) == ("deepseek_v41" if "v41" in name else "deepseek_v4")


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("VLLM_HOST=0.0.0.0", []),
        ("HOST=::\nAPI_KEY=${NOT_SET_ANYWHERE:-}", []),
        ("HOST=box.example\nALLOW_NO_KEY=0", []),
        ("EXTRA_ARGS=--host 192.0.2.1", []),
        ("TP=3", ["--host=0.0.0.0"]),
    ],
)
def test_a_public_api_needs_a_key_or_the_users_word(written, text, flags):
    with pytest.raises(BadInputError, match="set ALLOW_NO_KEY=1"):
        written(text, flags=flags)
    assert written(text, "ALLOW_NO_KEY=1", flags=flags).api_key is None
    assert written(text, "API_KEY=k", flags=flags).api_key == "k"


def test_a_profile_knows_which_variables_it_read(tmp_path, monkeypatch):
    for name in ("MY_KEY", "MY_PORT", "TP", "NCCL_DEBUG"):
        monkeypatch.setenv(name, "3")
    (path := tmp_path / "mine.env").write_text(
        "TP=2\nAPI_KEY=${MY_KEY:-}\nPORT=${NOT_SET:-800$MY_PORT}\nGRAPH=$TP\nHF_A='$NCCL_DEBUG'"
    )
    assert load_profile(str(path)).referenced == {"MY_KEY", "MY_PORT"}


def test_a_public_api_is_still_reached_on_loopback(written):
    assert written("VLLM_HOST=0.0.0.0\nAPI_KEY=k").url == "http://127.0.0.1:8000"
    assert written("HOST=::\nAPI_KEY=k").url == "http://[::1]:8000"
    assert written("HOST=::\nAPI_KEY=k").warnings == ()


def test_each_node_gets_its_own_values(written):
    text = TWO_NODES + "NCCL_IB_HCA=a\nNODE1_NCCL_IB_HCA=b\nNODE1_SSH=me@w\nNODE1_MODEL=/m\n"
    head, worker = written(text).nodes
    assert [node.env["NCCL_IB_HCA"] for node in (head, worker)] == ["a", "b"]
    assert [node.env["VLLM_HOST_IP"] for node in (head, worker)] == ["127.0.0.1", "127.0.0.2"]
    assert (head.host, worker.host, worker.argv[2]) == (None, "me@w", "/m")
    assert "--headless" in worker.argv and "--headless" not in head.argv
    assert (flag(worker, "--node-rank"), flag(worker, "--master-addr")) == ("1", "127.0.0.1")
    assert {node.env["NCCL_IB_HCA"] for node in written(text, "NCCL_IB_HCA=c").nodes} == {"c"}


def test_an_address_given_for_this_node_changes_no_other(written):
    found = written(TWO_NODES, "NODE_RANK=1", "VLLM_HOST_IP=127.0.0.9")
    assert [node.address for node in found.nodes] == ["127.0.0.1", "127.0.0.9"]
    assert (
        flag(written(TWO_NODES, "MASTER_ADDR=127.0.0.7").nodes[1], "--master-addr") == "127.0.0.7"
    )


def test_a_gid_index_is_never_pinned_in_silence_or_exported_empty(written):
    assert "pinned" in written(TWO_NODES + "NCCL_IB_GID_INDEX=3").warnings[0]
    node = written(TWO_NODES + "NCCL_IB_GID_INDEX=").nodes[0]
    inherited = {"NCCL_IB_GID_INDEX": "", "VLLM_PORT": "8000", "KEPT": ""}
    assert set(process_environment(node, inherited)) == {"KEPT", *node.env}


@pytest.mark.parametrize("key", ["NCCL_ALGO=Ring", "VLLM_DISABLE_PYNCCL=1", "VLLM_PLUGINS=a"])
def test_what_nodes_must_share_cannot_be_set_for_one(written, key):
    with pytest.raises(BadInputError, match=r"NODE1_.*line 4.*same on every node"):
        written(f"{TWO_NODES}NODE1_{key}")
    assert written(f"{TWO_NODES}NODE0_{key}\nNODE1_{key}") == written(TWO_NODES + key)


@pytest.mark.parametrize("key", ["P2P=0", "VLLM_LOGGING_LEVEL=DEBUG", "VLLM_CACHE_ROOT=/x"])
def test_what_is_a_nodes_own_business_may_differ(written, key):
    head, worker = written(f"{TWO_NODES}NODE1_{key}").nodes
    differing = {name for name, _ in worker.env.items() - head.env.items()} - {"VLLM_HOST_IP"}
    assert differing and not any(map(must_match, differing))


def test_a_users_flag_replaces_ours_and_the_launch_follows_it():
    flags = ["--port=9", "--tensor_parallel", "2", "--served-model-name", "a", "b"]
    flags += ["--no-enable-prefix-caching", "--max-model-len", "auto", "--seed", "-1"]
    found = launch("3x-rtxpro6000", flags=flags)
    argv = found.nodes[0].argv
    assert (found.url, found.deployment.cluster.world_size, found.model) == (
        "http://127.0.0.1:9",
        2,
        "a",
    )
    assert found.max_model_len is None and argv.count("--max-model-len") == 1
    assert "--enable-prefix-caching" not in argv and argv[-2:] == ("--seed", "-1")


def test_a_backend_with_no_kernel_for_the_experts_is_refused():
    with pytest.raises(BadInputError, match=r"MOE_BACKEND .*no flashinfer_b12x kernel"):
        launch("7x-32gb", "MOE_BACKEND=flashinfer_b12x")


@pytest.mark.parametrize(
    "spelt",
    [
        """--speculative-config '{"method": "KIND", "num_speculative_tokens": 3}'""",
        "-sc.method=KIND -sc.num_speculative_tokens 3",
        "--spec-method KIND --spec-tokens 3",
    ],
)
def test_a_draft_asked_for_by_vllms_flags_is_checked_and_planned_for(written, spelt):
    text = "MODEL=flash-0731\nPP=3\nCARD_MEMORY=96G,96G,16G\nMAX_NUM_SEQS=8\nGRAPH=8\n"
    found = written(text, flags=shlex.split(spelt.replace("KIND", "dspark")))
    assert found.nodes[0].env == written(text, "MODE=dspark").nodes[0].env
    assert found.nodes[0].env != written(text).nodes[0].env
    assert "(3 draft tokens + 1)" in found.warnings[0]
    with pytest.raises(BadInputError, match="holds the DSpark draft and no MTP"):
        written(text, flags=shlex.split(spelt.replace("KIND", "mtp")))


def test_another_kind_of_draft_replaces_ours_and_keeps_the_checkpoint():
    ngram = {"method": "ngram", "num_speculative_tokens": 2}
    (node,) = launch("3x-rtxpro6000-dspark", flags=["-sc", json.dumps(ngram)]).nodes
    assert node.argv[2] == FLASH_0731 and flag(node, "--speculative-config") == ngram
    with pytest.raises(BadInputError, match="must be a JSON object"):
        launch("3x-rtxpro6000", flags=["-sc", "{method:ngram}"])


def test_vllm_is_not_told_the_draft_tokens_twice():
    (node,) = launch("3x-rtxpro6000", flags=["--spec-tokens", "3"]).nodes
    assert flag(node, "--speculative-config")["num_speculative_tokens"] == 3
    assert "--spec-tokens" not in node.argv


def test_a_download_is_found_in_the_profiles_own_cache(written, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    (snapshot := tmp_path / "hub/models--me--tuned/snapshots/abc").mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(RELEASES[FLASH_0731]))
    with pytest.raises(BadInputError, match="holds the DSpark draft"):
        written(f"MODEL=me/tuned\nREVISION=abc\nHF_HOME={tmp_path}\nMODE=standard-mtp2")


def test_the_digest_differs_only_for_what_nodes_must_share():
    def digest(*overrides):
        return fingerprint(launch("2x-spark", *overrides))

    assert digest() == digest("NODE_RANK=1", "NCCL_IB_HCA=x", "VLLM_CACHE_ROOT=/x", "API_KEY=k")
    changes = ("PCIE_ALLREDUCE=1", "NCCL_ALGO=Ring", "LAYOUT=padded", "MAX_BATCHED=4096")
    assert len({digest(), *map(digest, changes)}) == 1 + len(changes)


def test_the_environment_outranks_the_file_for_passed_variables_too(tmp_path):
    (path := tmp_path / "mine.env").write_text("NCCL_NET=IB\nLD_LIBRARY_PATH=/mine:/usr/lib")
    environment = {"NCCL_NET": "Socket", "LD_LIBRARY_PATH": "/usr/lib", "NCCL_DEBUG": "INFO"}
    passed = load_profile(str(path), (), environment).passed(0)
    assert passed == {"NCCL_NET": "Socket", "LD_LIBRARY_PATH": "/mine:/usr/lib"}


def test_stages_are_split_for_the_cards_that_the_host_has(written, tmp_path, monkeypatch):
    def split(*overrides):
        env = written("TP=1\nPP=3\nMODE=dspark\n", *overrides).nodes[0].env
        return env["VLLM_PP_LAYER_PARTITION"]

    assert split("CARD_MEMORY=96GiB") == "15,16,12"
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, [98304, 65536, 32768]))
    assert split() == split("CARD_MEMORY=96GiB, 64 GiB,32G") == "25,15,3"
    assert split("GPUS=2,1,0") == split("CARD_MEMORY=32G,64G,96G") != "25,15,3"
    assert split("PP_LAYERS=10,10,23") == "10,10,23"
    with pytest.raises(BadInputError, match="Set PP_LAYERS"):
        split("MODEL=/absent")


def test_numa_nodes_come_from_the_hosts_own_gpus(written, tmp_path, monkeypatch):
    for bus, node in (("0000:e0:00.0", -1), ("0000:e1:00.0", 1), ("0000:e2:00.0", 1)):
        (device := tmp_path / "sys/bus/pci/devices" / bus).mkdir(parents=True)
        (device / "numa_node").write_text(f"{node}\n")
    monkeypatch.setattr(Gpu.numa_node, "__defaults__", (tmp_path,))
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, [98304] * 3))
    argv = " ".join(written("GPUS=2,0,1\nNUMA_BIND=1").nodes[0].argv)
    assert "--numa-bind --numa-bind-nodes 1 0 1 " in argv
    assert "--no-numa-bind" in written("NUMA_BIND=0").nodes[0].argv
    assert "numa" not in " ".join(written("TP=3").nodes[0].argv)


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        (f"API_KEY={SECRET}", []),
        (f"VLLM_API_KEY={SECRET}", []),
        (f"HF_TOKEN={SECRET}", []),
        (f"HF_ENDPOINT=http://me:{SECRET}@127.0.0.1", []),
        (f"HTTPS_PROXY=me:{SECRET}@127.0.0.1:9", []),
        (f"EXTRA_ARGS=--api-key {SECRET}", []),
        ("", [f"--api-k={SECRET}"]),
        ("", ["--api-key", f"-{SECRET}"]),
        ("", ["--hf_token", SECRET]),
    ],
)
def test_a_secret_reaches_the_server_by_its_environment_alone(written, line, flags):
    found = written(TWO_NODES + line, flags=flags)
    assert SECRET not in repr(found) + as_shell(found)
    assert any(SECRET in value for value in process_environment(found.nodes[0], {}).values())


@pytest.mark.parametrize(
    "text",
    ['API_KEY="{}', "API_KEY={}\nAPI_KEY=b", "API_KEY={};x", "{}", "APIKEY={}", "API_KEY=${}"],
)
def test_an_error_never_shows_a_secret(written, text):
    with pytest.raises(BadInputError) as refused:
        written(text.format("s3cret"))
    assert "s3cret" not in str(refused.value)


@with_fixtures
@given(model=SHELL_TEXT, name=SHELL_TEXT, variable=SHELL_TEXT, word=SHELL_TEXT)
def test_text_stays_text_in_a_pasted_command(written, tmp_path, model, name, variable, word):
    def quoted(text):
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"

    model, name, variable, word = (f"x{text}x" for text in (model, name, variable, word))
    name = "".join(name.split())  # a space would part two names
    text = f"MODEL={quoted(model)}\nSERVED_MODEL_NAME={quoted(name)}\nHF_HOME={quoted(variable)}"
    found = written(text, flags=["--chat-template", word])
    path = program(tmp_path, "vllm", 'printf "%s\\0" "$HF_HOME" "$@"')
    pasted = subprocess.run(
        ["sh", "-c", as_shell(found)], env={"PATH": path}, cwd=tmp_path, capture_output=True
    )
    seen = pasted.stdout.decode().split("\0")[:-1]
    assert seen == [variable, *found.nodes[0].argv[1:]]
    assert (seen[2], seen[seen.index("--served-model-name") + 1], seen[-1]) == (model, name, word)


@settings(with_fixtures, max_examples=200)
@given(
    st.dictionaries(
        st.sampled_from([*map(str.upper, Settings.model_fields), "NODE1_ADDRESS", "NODE1_GPUS"]),
        st.sampled_from(["0", "1", "2", "3", "1,1", "64K", "9G", "auto", "dspark", "::1"])
        | SHELL_TEXT,
        min_size=1,
        max_size=4,
    )
)
def test_any_profile_gives_a_launch_or_a_clear_refusal(written, keys):
    try:
        found = written("".join(f"{key}={value}\n" for key, value in keys.items()))
    except BadInputError as error:
        assert "mine" in str(error) and "\n" not in str(error)
    else:
        assert found.deployment.cluster.world_size % len(found.nodes) == 0
        assert all(type(word) is str for node in found.nodes for word in node.argv)


def test_profiles_and_the_manual_list_every_profile_and_key():
    listed = call("profiles", "--json").json
    assert all(one["about"] and one["run"] for one in listed["profiles"])
    names = [*bundled_profiles(), *(key["key"] for key in listed["keys"])]
    printed, manual = call("profiles").out, (ROOT / "docs/profiles.md").read_text()
    assert [name for name in names if name not in printed or f"`{name}`" not in manual] == []


def test_the_estimate_follows_a_flag_that_stops_flashinfers_tuning():
    keys = ("3x-rtxpro6000", "BACKEND=lucifer-cutlass", "LAYOUT=rotated")
    with pytest.raises(BadInputError, match="--no-enable-flashinfer-autotune"):
        launch(*keys)
    assert launch(*keys, flags=["--no-enable-flashinfer-autotune"]).nodes


def test_an_inherited_variable_of_ours_that_is_misspelt_is_refused(monkeypatch):
    monkeypatch.setenv("DS4_LAYOT", "padded")
    with pytest.raises(BadInputError, match=r"no variable DS4_LAYOT .*DS4_LAYOUT"):
        launch("3x-rtxpro6000")


@pytest.mark.parametrize("words", ["--block-size.a 1", """--block-size '{"a": 1}'"""])
def test_json_is_refused_where_a_number_belongs(words):
    with pytest.raises(BadInputError, match="--block-size cannot be JSON"):
        launch("3x-rtxpro6000", flags=shlex.split(words))
