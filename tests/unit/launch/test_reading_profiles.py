import os
import re

import pytest

from tests.support.launch.commands import flag, launch, run
from tests.support.real_data import DATA, needs_real_data
from vllm_ds4_overlay.base.errors import BadInputError

CLEAN = f"""\
MODEL={os.environ["HOME"]}/absent
GPUS=0,1,2
TP=3
BACKEND=b12x-a16
MAX_MODEL_LEN=524288
MAX_BATCHED=8192
GPU_MEM=0.94
PORT=8100
BREAKABLE_CUDAGRAPH=1
PCIE_ONESHOT_MIN_SIZE=64KB
NCCL_P2P_DISABLE=1
NCCL_IB_HCA=a,b
"""
HOME = os.environ["HOME"]


def each_line(change):
    return "".join(change(*line.split("=")) + "\n" for line in CLEAN.splitlines())


SAVED_OTHERWISE = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "no last newline": CLEAN.strip(),
    "export": each_line(lambda key, value: f"export {key}={value}"),
    "double quotes": each_line(lambda key, value: f'{key}="{value}"'),
    "single quotes": each_line(lambda key, value: f"{key}='{value}'"),
    "spaces": each_line(lambda key, value: f"  {key} = {value} \t"),
    "comments": "#!/bin/sh\n\n" + each_line(lambda key, value: f"{key}={value} # it's `x`; $(y)"),
    "lower case": each_line(lambda key, value: f"{key.lower()}={value}"),
    "twice": CLEAN + CLEAN.replace("64KB", "65536"),
    "lists": CLEAN.replace(",", ", "),
    "gpus by spaces": CLEAN.replace("0,1,2", '"0 1 2"'),
    "true": CLEAN.replace("=1\n", "=True\n"),
    "units": CLEAN.replace("64KB", "64 kib").replace("524288", "512k").replace("0.94", "94%"),
    "thousands": CLEAN.replace("524288", "524,288").replace("8192", "8_192"),
    "spelling": CLEAN.replace("b12x-a16", "B12X_A16"),
    "braced home": CLEAN.replace(HOME, "${HOME}"),
    "home": CLEAN.replace(HOME, "$HOME"),
    "tilde": CLEAN.replace(HOME, "~"),
    "default": CLEAN.replace("TP=3", "TP=${NOT_SET_ANYWHERE:-3}"),
    "default with a variable": CLEAN.replace(f"{HOME}/absent", "${NOT_SET:-${HOME}/absent}"),
    "quoted default": CLEAN.replace(f"{HOME}/absent", '${NOT_SET:="$HOME/absent"}'),
    "flags over lines": CLEAN + 'EXTRA_ARGS="\n  --port \\\n  8100\n  --moe-backend b12x\n"\n',
    "empty": CLEAN + "GRAPH=\nNCCL_IB_GID_INDEX=  # never\n",
    "tp from gpus": CLEAN.replace("TP=3\n", ""),
    "aliases": CLEAN.replace("TP=", "TP_SIZE=")
    .replace("MAX_BATCHED", "MAX_NUM_BATCHED_TOKENS")
    .replace("GPU_MEM", "GPU_MEMORY_UTILIZATION")
    .replace("PORT", "VLLM_PORT")
    .replace("GPUS", "CUDA_VISIBLE_DEVICES"),
}


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_a_file_as_people_save_it_gives_the_same_launch(written, form):
    assert written(SAVED_OTHERWISE[form]) == written(CLEAN)


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("MAX_MODLE_LEN=8", "line 3: MAX_MODLE_LEN is not a key (did you mean MAX_MODEL_LEN?)"),
        ("TPP=3", "did you mean TP?"),
        ("NCLL_DEBUG=INFO", "did you mean NCCL_DEBUG?"),
        ("VLLM_PROT=1", "did you mean VLLM_PORT?"),
        ("DS4_ALLREDUCE_MINSIZE=1", "did you mean DS4_ALLREDUCE_MIN_SIZE?"),
        ("BACKEND=b12x-a61", "did you mean b12x-a16?"),
        ("GPU_MEM=94", "line 3: GPU_MEM cannot be '94': write a fraction"),
        ("GPU_MEM=0,94", "such as 0.94"),
        ("GPU_MEM=nan", "such as 0.94"),
        ("TP=0", "line 3: TP cannot be '0'"),
        ("TP=2.5", "whole number"),
        ("PORT=70000", "65535"),
        ("GPUS=0,1,1", "each GPU once"),
        ("MODEL=--help", "must not start with -"),
        ("HOST=http://a:1", "no scheme"),
        ("KV_CACHE_MEMORY=10", "with its unit"),
        ("KV_CACHE_DTYPE=nvfp4_ds_mla", "write fp8"),
        ("DCP=2", "line 3): vLLM cannot split"),
        ("TP=3\nTP_SIZE=2", "line 4: TP_SIZE contradicts TP ("),
        ("GPUS=0,1\nTP=3", "2 GPUs are listed for 3 ranks"),
        ("GPUS=0,1,2,3\nTP=3", "4 GPUs are listed for 3 ranks"),
        ("MODE=standard-mtp2\nMTP_TOKENS=3", "line 4: MTP_TOKENS asks for 3 draft tokens"),
        ("MTP_TOKENS=2\nDSPARK_TOKENS=5", "set MODE"),
        ("MODEL=DeepSeek-V4-Flash-0731\nMODE=standard-mtp2", "holds the DSpark draft and no MTP"),
        ("MODEL=deepseek-ai/DeepSeek-V4-Flash\nMODE=dspark", "set MODE=standard-mtp2"),
        ("BACKEND=b12x-a8\nMOE_BACKEND=marlin", "MOE_BACKEND contradicts BACKEND"),
        ("TP=3\nBACKEND=lucifer-cutlass\nLAYOUT=rotated", "tunes in lockstep"),
        ("P2P=0\nNCCL_P2P_DISABLE=0", "NCCL_P2P_DISABLE contradicts P2P"),
        ("PCIE_ONESHOT_MIN_SIZE=128KB", "PCIE_ONESHOT_MIN_SIZE ("),
        ("MAX_MODEL_LEN=2M", "at most 1048576"),
        ("MAX_NUM_SEQS=64\nMAX_BATCHED=32", "raise MAX_BATCHED"),
        ("PP=2\nPP_LAYERS=20,20", "add up to 43"),
        ("PP=2\nMODE=dspark\nPP_LAYERS=41,2", "layers that DSpark reads"),
        ("TP=3\nNNODES=2\nMASTER_ADDR=127.0.0.1", "3 ranks do not divide over 2 nodes"),
        ("NNODES=2", "need NODE0_ADDRESS"),
        ("NNODES=2\nNODE2_ADDRESS=127.0.0.1", "is for node 2"),
        ("NODE1_MAX_MODEL_LEN=8", "must be the same on every node"),
        ("VLLM_HOST_IP=127.0.0.1\nMASTER_ADDR=127.0.0.2", "both are the address of node 0"),
        ("NODE_RANK=1", "numbered 0 to 0"),
        ("HEADLESS=1", "every node but 0 is headless"),
        ("MODEL=$(pwd)/x", "line 3: MODEL holds a shell command"),
        ('MODEL="`pwd`"', "holds a shell command"),
        ("NCCL_DEBUG=INFO; true", "holds a shell command"),
        ("NCCL_DEBUG=INFO TP=3", "on its own line"),
        ("source other.env", "line 3 is not KEY=VALUE"),
        ("TP", "line 3 is not KEY=VALUE"),
        ("TP: 3", "line 3 is not KEY=VALUE"),
        ('MODEL="open', "line 3: MODEL has an unclosed quote"),
        ("MODEL=${NOT_SET_ANYWHERE}/x", "uses $NOT_SET_ANYWHERE, which is not set"),
        ("MODEL=${HOME%/}", "only ${NAME}"),
        ("MODEL=a\0b", "control character"),
    ],
)
def test_a_fault_is_named_with_its_key_its_line_and_a_fix(written, lines, said):
    with pytest.raises(BadInputError) as refused:
        written(f"# mine\n\n{lines}\n")
    assert said in str(refused.value)
    assert "mine.env, line " in str(refused.value) and "\n" not in str(refused.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"#" * 70000, "over 64 KiB"),
        (b"", "sets no key"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"HF_A=" + b"x" * 999 + b"\nHF_A=" + b"${HF_A}" * 8000, "expands"),
        (b"HF_A=" + b"x" * 60000 + b"\nHF_B=$HF_A" * 400, "expands"),
    ],
    ids=["large", "empty", "utf-16", "one large expansion", "many expansions"],
)
def test_what_is_not_a_profile_is_refused(written, content, said):
    with pytest.raises(BadInputError, match=said):
        written(content)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["3x-rtx6000"], "did you mean 3x-rtxpro6000?"),
        (["/dev/zero"], "over 64 KiB"),
        (["/"], "Is a directory"),
        (["x" * 5000], "neither a file nor"),
        (["3x-rtxpro6000", "TP"], "not KEY=VALUE"),
        (["TP=3"], "name a profile"),
    ],
    ids=range(6),
)
def test_the_command_refuses_in_one_line_with_status_2(arguments, said):
    done = run("serve", *arguments, "--dry-run", "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert said in done.stderr


def test_an_override_outranks_what_the_file_implies(written):
    text = "GPUS=0,1,2\nTP=3\nMODE=standard-mtp2\nMTP_TOKENS=2\nGRAPH=512\n"

    def draft(*overrides):
        config = flag(written(text, *overrides).nodes[0], "--speculative-config")
        return config["method"], config["num_speculative_tokens"]

    assert draft("MODE=standard-mtp3") == draft("MTP_TOKENS=3") == ("mtp", 3)
    assert draft("MODE=dspark") == ("dspark", 5)
    assert written(text, "MODE=dspark").model == "deepseek-ai/DeepSeek-V4-Flash-0731"
    assert "--max-cudagraph-capture-size" not in written(text, "GRAPH=").nodes[0].argv
    assert written(text, "TP=2").warnings == ("only the first 2 of GPUS will be used",)


@needs_real_data
def test_the_write_ups_profile_works_as_written_and_is_the_bundled_one():
    theirs = launch(DATA / "launch/3x-rtxpro6000.env")
    assert theirs == launch("3x-rtxpro6000", "PCIE_ONESHOT_MIN_SIZE=64KB")


@needs_real_data
def test_another_launchers_keys_are_named_in_one_message_and_the_rest_works(written):
    text = (DATA / "launch/3x-spark.env").read_text()
    with pytest.raises(BadInputError, match="another launcher") as refused:
        written(text)
    named = re.findall(r"(\w+) (?:is not a key )?\(", str(refused.value))
    kept = [row for row in text.splitlines() if row.split("=")[0] not in named]
    assert len(text.splitlines()) - len(kept) == 6
    with pytest.raises(BadInputError, match=r"MOE_BACKEND .*no flashinfer_b12x kernel.*use b12x"):
        written("\n".join(kept))
    rest = written("\n".join(kept), "MOE_BACKEND=b12x", "ALLOW_NO_KEY=1")
    assert (len(rest.nodes), rest.url) == (3, "http://127.0.0.1:8100")
    assert flag(rest.nodes[0], "--speculative-config")["method"] == "dspark"
    assert not {"VLLM_PORT", "VLLM_HOST"} & set(rest.nodes[0].env)
    assert [node.env.get("VLLM_HOST_IP") for node in rest.nodes] == ["192.168.200.1", None, None]
