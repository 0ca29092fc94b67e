"""Pins the public API. public_api.txt has a line for each name, parameter, default, field, flag, op and cache group.

A released line never changes and never goes. To export something, add the lines that the test prints.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import jax
import typer.main

import jaxinfer as ji
from jaxinfer import cli, serve, training, viz
from tests.tiny import CONFIGS


def parameters(name, function):
    yield f"{name}()"
    for position, each in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        place = "keyword" if each.kind == each.KEYWORD_ONLY else f"{each.kind.name.lower()} {position}"
        default = "required" if each.default is each.empty else f"default {each.default!r}"
        if not each.name.startswith("_"):
            yield f"{name}({each.name}): {place}, {default}"


def members(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in kind)
        return
    if issubclass(kind, Exception):
        yield f"{name}: a {kind.__base__.__name__}"
        return
    yield from parameters(name, kind.__init__)
    fields = {each.name for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    protocols = {"__aenter__", "__aexit__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
    for member in fields | set(dir(kind)):
        if not member.startswith("_") or member in protocols:
            value = getattr(kind, member, None)
            yield from parameters(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]


def library():
    from jaxinfer.evaluation import JaxinferLM  # its other members are lm-eval's

    yield from parameters("ji.evaluation.JaxinferLM", JaxinferLM.__init__)
    for prefix, module in {"ji": ji, "ji.serve": serve, "ji.training": training, "ji.viz": viz}.items():
        for name in module.__all__:
            value = getattr(module, name)
            yield from (members if inspect.isclass(value) else parameters)(f"{prefix}.{name}", value)


def flags():
    for name, command in typer.main.get_command(cli.app).commands.items():
        for each in command.params:
            default = getattr(each.default, "value", each.default)
            repeats = ", repeated" * each.multiple
            yield f"jaxinfer {name} {'/'.join([*each.opts, *each.secondary_opts])}: default {default!r}{repeats}"
            for choice in type(each.default) if isinstance(each.default, enum.Enum) else ():
                yield f"jaxinfer {name} {each.opts[0]} {choice.value}"


def names_in_results():
    """Strings that programs use as keys, and the members of objects that are returned but not exported."""
    for config in (
        CONFIGS["qwen3_5_moe"] | {"mtp_num_hidden_layers": 1},
        CONFIGS["qwen2-window"],
        CONFIGS["deepseek_v3"],
        CONFIGS["granite_hybrid"],
    ):
        model = ji.random_model(config)
        report = ji.select_kernels(model)
        yield from (f"kernel op {op}" for op in report)
        yield from (f"kernel choice .{each.name}" for each in dataclasses.fields(report["projection"]))
        generation = jax.eval_shape(
            lambda model: ji.start_generation(model, [[1, 2]], [2], jax.random.key(0), num_speculative_tokens=2), model
        )
        yield from (f"cache group {name}" for name in generation.cache.groups)
    pool = ji.LLM(model, max_model_len=64).stats().pools["full_attention"]
    yield from (f"pool .{each.name}" for each in dataclasses.fields(pool))
    replicated = ji.plan_placement(config, tp=2).replicated[0]
    yield from (f"replicated .{each.name}" for each in dataclasses.fields(replicated))
    config_names = {"vocab_size", "max_model_len", "stop_token_ids"} & set(vars(model.config))
    yield from (f"model config .{name}" for name in config_names)


def test_the_public_api_is_the_pinned_one():
    pinned = set((Path(__file__).parent / "public_api.txt").read_text(encoding="utf-8").splitlines())
    found = {*library(), *flags(), *names_in_results()}
    assert not pinned - found, "Released programs rely on these:\n" + "\n".join(sorted(pinned - found))
    assert not found - pinned, "If these are meant to be public, pin them:\n" + "\n".join(sorted(found - pinned))
