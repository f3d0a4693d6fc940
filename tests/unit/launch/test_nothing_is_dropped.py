"""What a user sets, in a file, the environment or flags, is used or is named in a message."""

import pytest

from tests.support.launch.commands import flag, launch
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.launch.command import launch_of, process_environment, read_deployment
from vllm_ds4_overlay.launch.profile import load_profile
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH_0731


def from_environment(**variables):
    return launch_of(read_deployment(load_profile(None, (), {"TP": "3", **variables})))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("LOAD_FORMAT", "safetensors", "--load-format safetensors"),
        ("KV_OFFLOADING_SIZE", "64", "--kv-offloading-size 64"),
        ("EXTRA_VLLM_ARGS", "--enforce-eager # --seed 1", "--enforce-eager"),
        ("ENFORCE_EAGER", "true", "--enforce-eager"),
        ("ENABLE_PREFIX_CACHING", "0", "--no-enable-prefix-caching"),
        ("DISABLE_PREFIX_CACHING", "1", "--no-enable-prefix-caching"),
        ("HF_OVERRIDES", '{"a":1}', '--hf-overrides {"a":1}'),
        ("BLOCK_SIZE", "256", "--block-size 256"),
        ("SERVER_PORT", "8100", "--port 8100"),
        ("SERVED_MODEL_NAME", "main second", "--served-model-name main second"),
        ("MAX_MODEL_LEN", "auto", "--max-model-len auto"),
    ],
)
def test_a_setting_is_used_from_a_file_and_from_the_environment(written, name, value, words):
    for found in (written(f"TP=3\n{name}='{value}'"), from_environment(**{name: value})):
        assert f" {words} " in f"{' '.join(found.nodes[0].argv)} "
        assert "--seed" not in found.nodes[0].argv


@pytest.mark.parametrize(
    "name", ["DSPARK_MODEL", "ALLREDUCE_MODE", "MODEL_DIR", "MAX_MODLE_LEN", "SPEC_DEPTH"]
)
def test_a_variable_that_looks_like_a_setting_is_refused_by_name(name):
    with pytest.raises(BadInputError, match=name):
        from_environment(**{name: "1"})


def test_other_programs_variables_are_left_alone():
    others = {"LOG_LEVEL": "debug", "CONFIG": "x", "TERM": "xterm", "MAX_JOBS": "2", "PWD": "/"}
    others |= {"KV_SERVICE_HOST": "127.0.0.1", "VLLM_PORT": "tcp://127.0.0.1:80", "MODULES": "a"}
    assert from_environment(**others) == from_environment()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("API_KEY", '"abc"'),
        ("API_KEY", "'abc' # mine"),
        ("HOST", '"127.0.0.1"'),
        ("NCCL_P2P_DISABLE", '"1"'),
    ],
)
def test_quotes_that_an_env_file_kept_are_refused(name, value):
    with pytest.raises(BadInputError, match=f"{name} still has its quotes"):
        from_environment(**{name: value})


def test_no_host_is_dropped_where_the_default_is_every_address(monkeypatch):
    def bound(host):
        return flag(from_environment(HOST=host, API_KEY="k").nodes[0], "--host")

    assert bound("x86_64-conda-linux-gnu") == "127.0.0.1"
    monkeypatch.setenv("DS4_DEFAULT_HOST", "0.0.0.0")
    assert (bound("127.0.0.1 "), bound("box.example")) == ("127.0.0.1", "box.example")
    with pytest.raises(BadInputError, match="HOST cannot be"):
        bound("127.0.0.1 # only here")


def test_a_key_in_the_shell_is_named_with_where_to_give_it(written, monkeypatch):
    monkeypatch.setenv("TP", "3")
    (warning,) = written("TP=2").warnings
    assert "give a setting as KEY=VALUE after" in warning


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("DS4_ALLREDUCE", "off", ") replaces the environment's DS4_ALLREDUCE"),
        ("CUDA_VISIBLE_DEVICES", "3,4,5", "replaces the environment's CUDA_VISIBLE_DEVICES"),
        ("VLLM_PORT", "9000", "VLLM_PORT will not be used"),
        ("VLLM_EXTRA_ARGS", "--seed 1", "VLLM_EXTRA_ARGS will not be used"),
        ("API_KEY", "s3cret", "API_KEY will not be used"),
        ("VLLM_USE_B12X_MOE", "1", "use MOE_BACKEND=b12x"),
    ],
)
def test_an_inherited_variable_that_has_no_effect_is_named(monkeypatch, name, value, said):
    monkeypatch.setenv(name, value)
    (warning,) = launch("3x-rtxpro6000").warnings
    assert said in warning and "s3cret" not in warning


def test_an_empty_key_says_that_the_variable_is_still_inherited(written, monkeypatch):
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    found = written("TP=3\nNCCL_DEBUG=WARN", "NCCL_DEBUG=")
    assert "NCCL_DEBUG" not in process_environment(found.nodes[0]) and not found.warnings
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    (warning,) = written("TP=3\nNCCL_DEBUG=").warnings
    assert "unset NCCL_DEBUG" in warning


def test_what_the_server_would_inherit_is_judged_like_a_key(written, monkeypatch):
    monkeypatch.setenv("DS4_LAYOUT", "rotated")
    with pytest.raises(BadInputError, match=r"DS4_LAYOUT \(environment\).*lockstep"):
        written("TP=3\nBACKEND=lucifer-cutlass")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    assert process_environment(written("TP=3").nodes[0])["CUDA_DEVICE_ORDER"] == "FASTEST_FIRST"
    monkeypatch.setenv("DS4_ALLREDUCE_MAX_SIZE", "lots")
    with pytest.raises(BadInputError, match="DS4_ALLREDUCE_MAX_SIZE"):
        written("TP=3")


@pytest.mark.parametrize("text", ["1", "0", "True", "no", "on", "AUTO"])
def test_the_all_reduce_switch_reads_alike_in_a_profile_and_in_the_plugin(
    written, monkeypatch, text
):
    from_profile = written(f"TP=3\nDS4_ALLREDUCE={text}").nodes[0].env["DS4_ALLREDUCE"]
    monkeypatch.setenv("DS4_ALLREDUCE", text)
    assert {True: "on", False: "off", None: "auto"}[Variable.ALLREDUCE.switch()] == from_profile


@pytest.mark.parametrize(
    ("text", "overrides", "said"),
    [
        ("MASTER_ADDR=192.0.2.10\nNODE_RANK=0", [], "set NNODES and TP"),
        ("API_KEY=\u201cabc\u201d", [], "typographic quote"),
        ("API_KEY=ab\u200bc", [], "invisible character"),
        ("API_KEY=abç", [], "only ASCII"),
        ("EXTRA_ARGS=--seed 1 \u2013enforce-eager", [], "typographic dash"),
        ("EXTRA_ARGS=--enforce-eagre", [], "did you mean --enforce-eager?"),
        ("BOX_OWNER=a\nLINK_MTU=9000\nIMAGE_TAG=b", [], "nor are LINK_MTU, IMAGE_TAG"),
        ("MODE=dspark", ["MTP_TOKENS=3"], "is for the other draft"),
        ("EXTRA_ARGS=--spec-method mtp", ["MODE=dspark"], "would lose to"),
        ("P2P=0\nEXTRA_ARGS=--enable-custom-all-reduce", [], "makes peer copies"),
        ("API_KEY=k\nEXTRA_ARGS=--grpc", [], "without the API key"),
        ("EXTRA_ARGS=--hos 0.0.0.0", [], "ALLOW_NO_KEY"),
    ],
)
def test_what_cannot_be_used_as_meant_is_refused(written, text, overrides, said):
    with pytest.raises(BadInputError) as refused:
        written(text, *overrides)
    assert said in str(refused.value) and "\n" not in str(refused.value)


def test_a_commented_flag_is_not_used(written):
    text = """EXTRA_ARGS="--seed 1 # --host 0.0.0.0
      # it's off: --port 9
      --response-role 'a # b' --chat-template c#d
    "
    """
    found = written(text)
    assert found.url == "http://127.0.0.1:8000"
    assert found.nodes[0].argv[-4:] == ("--response-role", "a # b", "--chat-template", "c#d")


def test_a_backend_in_the_kernel_config_replaces_the_profiles():
    flags = ["--kernel-config", '{"moe_backend": "marlin", "enable_jit_warmup": false}']
    (node,) = launch("3x-rtxpro6000", flags=flags).nodes
    assert flag(node, "--moe-backend") == "marlin" and "b12x" not in " ".join(node.argv)
    assert flag(node, "--kernel-config") == {"enable_jit_warmup": False}


def test_a_users_json_adds_to_the_profiles():
    flags = ["-cc", '{"mode": 0}', "-cc.cudagraph_num_of_warmups=3"]
    flags += ["-sc", '{"method": "mtp", "num_speculative_tokens": 1}']
    (node,) = launch("3x-rtxpro6000", "DRAFT_SAMPLE_METHOD=greedy", flags=flags).nodes
    wanted = {"cudagraph_mode": "FULL_AND_PIECEWISE", "mode": 0, "cudagraph_num_of_warmups": 3}
    assert wanted.items() <= flag(node, "--compilation-config").items()
    assert list(flag(node, "--speculative-config").values()) == ["mtp", 1, "greedy", "b12x"]


def test_a_draft_from_another_checkpoint_keeps_the_profiles_method():
    flags = ["--spec-model", "/drafts/dspark"]
    (node,) = launch("3x-rtxpro6000-dspark", "MODEL=flash", flags=flags).nodes
    assert flag(node, "--speculative-config")["method"] == "dspark"


def test_flags_rank_with_the_source_that_holds_them(written):
    text = "PORT=1\nEXTRA_ARGS=--port 2"
    assert written(text).url.endswith(":2") and "replaces PORT" in written(text).warnings[0]
    assert written(text, "PORT=3").url.endswith(":3")
    assert written(text, "PORT=3", flags=["--port", "4"]).url.endswith(":4")


def test_a_flag_that_replaces_itself_is_warned_of(written):
    text = "EXTRA_ARGS=--seed 1 -cc.mode=0 --middleware a --middleware b -cc.custom_ops+=none"
    assert written(f"{text} --seed 1 -cc.custom_ops+=+a", flags=["--seed", "2"]).warnings == ()
    assert len(written(f"{text} --seed 2 -cc.mode=1").warnings) == 2


def test_a_config_file_outranks_the_profile_and_keeps_its_key_secret(written, tmp_path):
    (file := tmp_path / "vllm.yaml").write_text(
        "port: 9\nhost:\nseed: 1\napi_key: s3cret\nasync-scheduling: false\n"
        "kernel-config:\n  monokernel: true"
    )
    found = written("TP=3\nPORT=8", flags=["--seed", "2", "--config", str(file)])
    (node,) = found.nodes
    assert (found.url, found.api_key, flag(node, "--seed")) == ("http://127.0.0.1:9", "s3cret", "2")
    assert "--no-async-scheduling" in node.argv and "s3cret" not in repr(found)
    assert flag(node, "--kernel-config") == {"monokernel": True}


def test_spellings_from_other_launchers_work(written):
    (node,) = written("TP=3\nMODE=dspark-mtp0\nGRAPH=auto\nLD_PRELOAD=/opt/libnccl.so.2").nodes
    assert node.argv[2] == FLASH_0731 and node.env["LD_PRELOAD"] == "/opt/libnccl.so.2"
    assert not {"--speculative-config", "--compilation-config"} & set(node.argv)


def test_without_p2p_vllms_all_reduce_is_off_on_every_node_and_ours_stays_on(written):
    for node in written("TP=2\nNODE0_ADDRESS=127.0.0.1\nNODE1_P2P=0").nodes:
        assert "--disable-custom-all-reduce" in node.argv and node.env["DS4_ALLREDUCE"] == "on"
    assert written("TP=2\nP2P=0\nPCIE_ALLREDUCE=0").nodes[0].env["DS4_ALLREDUCE"] == "off"
    assert "no effect" in written("TP=2\nP2P=1\nNCCL_P2P_DISABLE=1").warnings[0]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("MODE=dspark PCIE_ONESHOT_MIN_SIZE=64KB", "48 KiB for each of 1 to 64 streams"),
        ("MODE=dspark PCIE_ONESHOT_MIN_SIZE=64KB", "No pass of the draft"),
        ("PCIE_ONESHOT_MIN_SIZE=64KB", "MTP's passes after its first would use it"),
        ("PCIE_ONESHOT_MIN_SIZE=64KB", "padded to 8 streams"),
        ("MODE=dspark PCIE_ONESHOT_MAX_SIZE=40KB", "Only DSpark's pass"),
        ("MODE=standard-mtp0 MAX_NUM_SEQS=7 PCIE_ONESHOT_MIN_SIZE=64KB", "takes only 64 KiB"),
        ("TP=2 GPUS= CARD_MEMORY= PCIE_ALLREDUCE= PCIE_ONESHOT_MAX_SIZE=1MB", "PCIE_ALLREDUCE=1"),
        ("MODE=standard-mtp0 PCIE_ONESHOT_MIN_SIZE=64KB", None),
        ("MODE=standard-mtp3 PCIE_ONESHOT_MIN_SIZE=64KB", None),
        ("PCIE_ONESHOT_MAX_SIZE=24KB", None),
    ],
)
def test_sizes_that_leave_out_every_decode_step_are_warned_of(keys, said):
    warnings = launch("3x-rtxpro6000", *keys.split()).warnings
    assert [said in warning for warning in warnings] == [True] * bool(said)
