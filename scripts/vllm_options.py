"""Writes launch/vllm_options.json from the installed vLLM's own parser and variables."""

import argparse
import dataclasses
import json
from pathlib import Path

TABLE = Path(__file__).resolve().parents[1] / "vllm_ds4_overlay/launch/vllm_options.json"
KINDS = {
    "int": "count",
    "float": "number",
    "human_readable_int": "size",
    "human_readable_int_or_auto": "size",
    "union_dict_and_str": "text",
}


def describe(action, spellings, configs):
    name = next(spelt for spelt in action.option_strings if spelt.startswith("--"))
    negations = sorted(getattr(action, "negative_option_strings", ()))
    is_json = "valid JSON" in (action.help or "")
    choices = [str(choice) for choice in action.choices or ()]
    option = {
        "aliases": sorted(set(spellings) - {name, *negations}),
        "negations": negations,
        "takes": {0: "none", "?": "optional", "+": "several"}.get(action.nargs),
        "kind": KINDS.get(getattr(action.type, "__name__", ""), "json" if is_json else "text"),
        # This one's choices depend on the platform.
        "choices": [] if name == "--mm-processor-device" else choices,
        "fields": sorted(f.name for f in dataclasses.fields(configs[name]))
        if name in configs
        else [],
    }
    if isinstance(action, argparse._AppendAction):
        option["takes"] = "repeated"
    return name, {key: value for key, value in option.items() if value and value != "text"}


def table():
    from vllm import __version__, config, envs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    spellings = {}
    for spelt, action in parser._option_string_actions.items():
        spellings.setdefault(action, []).append(spelt)
    configs = {
        "--attention-config": config.AttentionConfig,
        "--compilation-config": config.CompilationConfig,
        "--kernel-config": config.KernelConfig,
        "--speculative-config": config.SpeculativeConfig,
    }
    return {
        "release": ".".join(__version__.split(".")[:2]),
        "flags": dict(sorted(describe(*pair, configs) for pair in spellings.items())),
        "variables": sorted(name for name in envs.environment_variables if name[:5] == "VLLM_"),
        "removed": sorted(envs.removed_environment_variables),
    }


def as_text(found):
    """One flag or variable a line, so that a new release gives a readable diff."""
    flags = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in found["flags"].items())
    return json.dumps(found | {"flags": {}}, indent=1).replace("{}", f"{{\n{flags}\n }}") + "\n"


if __name__ == "__main__":
    TABLE.write_text(as_text(table()))
