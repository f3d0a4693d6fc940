import pytest

from vllm_ds4_overlay.models.deepseek_v41.tiny import tiny_config


@pytest.fixture(scope="session")
def tiny_v41(tmp_path_factory):
    from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint

    folder = tmp_path_factory.mktemp("v41")
    write_checkpoint(folder, tiny_config())
    return folder
