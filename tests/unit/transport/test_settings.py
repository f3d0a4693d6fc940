import pytest

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.transport import AllReduceSettings


def from_env(**values):
    return AllReduceSettings.from_env(
        {f"DS4_ALLREDUCE_{name}": text for name, text in values.items()}
    )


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
        CONNECT_TIMEOUT="9",
    ) == AllReduceSettings(65536, 65536, True, False, ("host", "pull"), 2.5, 60, 3, True, 9)


def test_empty_variables_count_as_unset():
    assert from_env(MIN_SIZE="", TIMEOUT=" ", P2P="auto") == AllReduceSettings()
    assert not AllReduceSettings().sizes_by_hand


def test_only_timing_on_gpus_reaches_three_mib():
    def mib(**values):
        return [from_env(**values).max_bytes_on(device) / 2**20 for device in ("cuda", "cpu")]

    assert (mib(), mib(MIN_SIZE="8KB"), mib(MAX_SIZE="2MB")) == ([3, 1], [1, 1], [2, 2])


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
