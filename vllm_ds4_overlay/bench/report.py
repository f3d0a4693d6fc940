"""One HTML page that needs nothing else: no script, no link, and every value escaped."""

import base64
from collections.abc import Sequence
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import jinja2

from vllm_ds4_overlay.bench import tables
from vllm_ds4_overlay.bench.compare import compare
from vllm_ds4_overlay.bench.loading import load
from vllm_ds4_overlay.bench.result import Kind, Result
from vllm_ds4_overlay.errors import BadInputError


def page(paths: Sequence[Path]) -> str:
    by_kind: dict[Kind, list[tuple[str, Result]]] = {}
    stems_differ = len({path.stem for path in paths}) == len(paths)
    for path in paths:
        for result in load(path):
            name = path.stem if stems_differ else f"{path.parent.name}/{path.stem}"
            by_kind.setdefault(result.kind, []).append((name, result))
    if not find_spec("matplotlib"):
        raise BadInputError("the report's plots need matplotlib: pip install matplotlib")
    from vllm_ds4_overlay.bench.plots import plots

    sections = [
        {
            "kind": kind,
            "results": named,
            "plots": [(title, base64.b64encode(svg).decode()) for title, svg in plots(kind, named)],
            "comparisons": [(name, compare([named[0][1]], [other])) for name, other in named[1:]],
        }
        for kind, named in by_kind.items()
    ]
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(sections=sections, tables=tables)
