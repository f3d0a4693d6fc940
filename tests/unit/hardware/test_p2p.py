import subprocess
import sys

import pytest

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.p2p import p2p_objection

PRO, GEFORCE = "NVIDIA RTX PRO 6000", "NVIDIA GeForce RTX 3090"


@pytest.mark.parametrize(
    ("gpus", "env", "objection"),
    [
        ([PRO, PRO], {}, ""),
        ([PRO, PRO], {"NCCL_P2P_DISABLE": "0", "NCCL_P2P_LEVEL": "SYS"}, ""),
        ([PRO, PRO], {"DS4_ALLREDUCE_P2P": "off"}, "DS4_ALLREDUCE_P2P is 0"),
        ([PRO], {"DS4_ALLREDUCE_P2P": "1", "NCCL_P2P_DISABLE": "1"}, "NCCL_P2P_DISABLE is set"),
        ([PRO, PRO], {"NCCL_P2P_LEVEL": "loc"}, "NCCL_P2P_LEVEL forbids P2P"),
        ([PRO, GEFORCE], {}, "P2P on GeForce needs DS4_ALLREDUCE_P2P=1"),
        ([PRO, GEFORCE], {"DS4_ALLREDUCE_P2P": "1"}, ""),
        ([GEFORCE], {}, ""),
    ],
)
def test_p2p_is_opt_in_on_geforce_and_follows_nccl(gpus, env, objection):
    assert p2p_objection(env, gpus) == objection


def test_a_bad_switch_is_refused_by_name():
    with pytest.raises(BadInputError, match="DS4_ALLREDUCE_P2P"):
        p2p_objection({"DS4_ALLREDUCE_P2P": "maybe"}, [PRO, PRO])


def test_the_rule_is_read_without_torch():
    code = "import sys, vllm_ds4_overlay.hardware.p2p; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
