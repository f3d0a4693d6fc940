"""A result records a launch in the same words as earlier results, and without its secrets."""

import json

from vllm_ds4_overlay.client.profiles import describe, load_launch


def test_flags_are_recorded_as_the_command_spells_them():
    flags = ["--no-async-scheduling", "--hf-overrides", '{"a": 1}', "--seed", "-1"]
    flags += ["--otlp-traces-endpoint", "https://me:canary@127.0.0.1/v1"]
    keys = ["MODEL=m", "SERVED_MODEL_NAME=a,b", "API_KEY=canary-key", "HF_TOKEN=canary-token"]
    described = describe(load_launch("simulator", keys, flags)[0])
    assert set(described["flags"].items()) >= {
        ("command", "vllm serve m"),
        ("--tensor-parallel-size", "3"),
        ("--served-model-name", "a b"),
        ("--enable-prefix-caching", "on"),
        ("--no-async-scheduling", "on"),
        ("--hf-overrides", '{"a":1}'),
        ("--seed", "-1"),
    }
    assert "canary" not in json.dumps(described)
