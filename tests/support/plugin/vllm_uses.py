"""Finds, by mypy's types, each name of vLLM's that the plugin imports or uses on an object."""

import ast
from pathlib import Path

from mypy import build, nodes, types
from mypy.main import process_options
from mypy.server.subexpr import get_subexpressions

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "vllm_ds4_overlay"
FILES = [
    *(path for path in PACKAGE.glob("plugin/*.py") if path.name != "one_gpu.py"),  # only a demo's
    *PACKAGE.glob("models/*/in_vllm/**/*.py"),
]


def imported():
    """As `module:name`, without the imports that only give types."""
    for path in FILES:
        tree = ast.parse(path.read_text())
        tree.body = [
            n
            for n in tree.body
            if "TYPE_CHECKING" not in ast.dump(getattr(n, "test", tree.body[0]))
        ]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm":
                yield from (f"{node.module}:{alias.name}" for alias in node.names)


def attributes():
    """The class of vLLM's that each is used on, or None where mypy knows no type, and its name."""
    _, options = process_options(["--config-file", str(ROOT / "pyproject.toml"), str(PACKAGE)])
    options.preserve_asts = options.export_types = True
    options.cache_dir = str(ROOT / ".mypy_cache")
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in FILES]
    modules = [module.removesuffix(".__init__") for module in modules]
    # Given as text, these are checked again, while all that they import comes from the cache.
    sources = [
        build.BuildSource(str(p), m, p.read_text()) for p, m in zip(FILES, modules, strict=True)
    ]
    result = build.build(sources, options)
    for module in modules:
        for use in get_subexpressions(result.files[module]):
            if isinstance(use, nodes.MemberExpr) and use.expr in result.types:
                if getattr(use.expr, "name", None) in ("tl", "triton"):  # vLLM only hands these on
                    continue
                for owner in _owners(result.types[use.expr], use.name):
                    yield owner, use.name, f"{module}:{use.line}"


def _owners(kind, name):
    kind = types.get_proper_type(kind)
    if isinstance(kind, types.UnionType):
        for item in kind.items:
            yield from _owners(item, name)
    elif isinstance(kind, types.AnyType):
        yield None
    elif isinstance(kind, types.Instance):
        defined = kind.type.get_containing_type_info(name)
        if defined is None and kind.type.fallback_to_any:
            yield None  # a base class of vLLM's that mypy does not follow
        elif (defined or kind.type).fullname.startswith("vllm."):
            yield next(c.fullname for c in kind.type.mro if c.fullname.startswith("vllm."))
