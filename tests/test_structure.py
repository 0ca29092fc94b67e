"""Imports point one way, and the public API is what it is on purpose."""

import ast
import inspect
from pathlib import Path

import jaxinfer as ji

ROOT = Path(__file__).parent.parent
# Each folder may import only those before it, and those of one group may not import each other.
FOLDERS = "core parallel cache models sampling speculation decoding text structured checkpoint engine api "
FOLDERS += "training|viz|evaluation|serve bench cli"
RANKS = {f"jaxinfer.{name}": rank for rank, group in enumerate(FOLDERS.split(), 1) for name in group.split("|")}
FILE_LIBRARIES = {"filelock", "huggingface_hub", "safetensors"}
TEXT_LIBRARIES = {"jinja2", "tokenizers"}
PEER_LIBRARIES = {"torch", "transformers", "triton", "flashinfer", "fla"}
PEER_SCRIPTS = {"jaxinfer.bench.peer", "jaxinfer.bench.torch_ops"}  # each runs as a process of its own


def may_import(module, imported):
    own, other = (".".join(name.split(".")[:2]) for name in (module, imported))
    return own == other or RANKS[other] < RANKS.get(own, 0)


def imports():
    for path in [*ROOT.glob("jaxinfer/**/*.py"), *ROOT.glob("kernels_pallas/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, prefix + alias.name) for alias in node.names)


def test_imports_point_one_way():
    for module, imported in imports():
        library = imported.partition(".")[0]
        if module in ("jaxinfer.__init__", "jaxinfer.__main__"):
            continue
        assert library != "jaxinfer" or may_import(module, imported), f"{module} imports {imported}"
        assert library not in FILE_LIBRARIES or module.startswith("jaxinfer.checkpoint"), f"{module} imports {imported}"
        assert library not in TEXT_LIBRARIES or module.startswith(("jaxinfer.text", "jaxinfer.checkpoint")), module
        assert library not in PEER_LIBRARIES or module in PEER_SCRIPTS, f"{module} imports {imported}"
        assert library != "lm_eval" or module.startswith(("jaxinfer.evaluation", "jaxinfer.cli.evaluate")), module
        assert not imported.startswith("jaxinfer.bench.torch_ops"), f"{module} imports {imported}"
        assert not imported.startswith("jax._src")


def test_every_module_lies_in_a_folder_that_says_what_it_is_for():
    assert {path.name for path in ROOT.glob("jaxinfer/*.py")} == {"__init__.py", "__main__.py"}
    for folder in {path.parent for path in ROOT.glob("jaxinfer/**/*.py")}:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text(encoding="utf-8"))), folder


def test_start_generation_has_the_options_and_defaults_of_generate():
    def defaults(function):
        return [(name, each.default) for name, each in inspect.signature(function).parameters.items()]

    assert defaults(ji.start_generation) == defaults(ji.generate)
