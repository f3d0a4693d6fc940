import pytest

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.transport import Settings
from vllm_ds4_overlay.transport.backend import Hardware
from vllm_ds4_overlay.transport.startup import p2p_objection


def from_env(**values):
    return Settings.from_env({f"DS4_ALLREDUCE_{name}": text for name, text in values.items()})


def test_every_variable_is_read():
    assert from_env(
        MIN_SIZE="64KB",
        MAX_SIZE="65536",
        SINGLE_CHANNEL="1",
        P2P="off",
        PLACEMENTS="Host, pull",
        TIMEOUT="2.5",
        STARTUP_TIMEOUT="60",
        SELFTEST_TIMEOUT="3",
        RETUNE="true",
    ) == Settings(65536, 65536, True, False, ("host", "pull"), 2.5, 60, 3, True)


def test_empty_variables_count_as_unset():
    assert from_env(MIN_SIZE="", TIMEOUT=" ", P2P="auto") == Settings()
    assert not Settings().sizes_by_hand


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("MIN_SIZE", "lots"),
        ("MIN_SIZE", "2MB"),
        ("MAX_SIZE", "-1"),
        ("MAX_SIZE", "1GB"),
        ("SINGLE_CHANNEL", "maybe"),
        ("P2P", "2"),
        ("PLACEMENTS", "push,nvlink"),
        ("TIMEOUT", "0"),
        ("TIMEOUT", "nan"),
        ("TIMEOUT", "inf"),
        ("STARTUP_TIMEOUT", "5m"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, text):
    with pytest.raises(BadInputError, match=f"^DS4_ALLREDUCE_{name}[^\n]*$"):
        from_env(**{name: text})


@pytest.mark.parametrize(
    ("card", "p2p", "env", "objection"),
    [
        ("NVIDIA RTX PRO 6000", None, {}, ""),
        ("NVIDIA RTX PRO 6000", None, {"NCCL_P2P_DISABLE": "0"}, ""),
        ("NVIDIA RTX PRO 6000", False, {}, "DS4_ALLREDUCE_P2P is 0"),
        ("NVIDIA RTX PRO 6000", True, {"NCCL_P2P_DISABLE": "1"}, "NCCL_P2P_DISABLE is set"),
        ("NVIDIA RTX PRO 6000", None, {"NCCL_P2P_LEVEL": "LOC"}, "NCCL_P2P_LEVEL forbids P2P"),
        ("NVIDIA GeForce RTX 3090", None, {}, "P2P on GeForce needs DS4_ALLREDUCE_P2P=1"),
        ("NVIDIA GeForce RTX 3090", True, {}, ""),
    ],
)
def test_p2p_is_opt_in_on_geforce_and_follows_nccl(card, p2p, env, objection):
    gpus = [Hardware("NVIDIA RTX PRO 6000", "first", ""), Hardware(card, "second", "")]
    assert p2p_objection(gpus, Settings(p2p=p2p), env) == objection
