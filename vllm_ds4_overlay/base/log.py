"""A logger under vLLM's, so that our lines appear in its log, in its format."""

import logging
import re

logger = logging.getLogger("vllm.ds4_overlay")


def plugin_lines(log: str) -> list[str]:
    """What the plugin said of the plan and the all-reduce in a server's log, each line once."""
    return list(dict.fromkeys(re.findall(r"\] DS4 (.*)", log)))


def as_paragraph(line: str) -> str:
    topic, _, details = line.partition(": ")
    return "\n  ".join([f"{topic[0].upper()}{topic[1:]}:", *details.split("; ")])
