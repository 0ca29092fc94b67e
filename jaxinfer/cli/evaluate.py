"""`jaxinfer eval`."""

import argparse
import importlib
import sys

import typer

from jaxinfer.core.compilation_cache import enable_compilation_cache

PASSES_ALL_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def evaluate(context: typer.Context) -> None:
    """Run lm-evaluation-harness, with all of its options and with jaxinfer as the model."""
    try:
        importlib.import_module("jaxinfer.evaluation")
    except ImportError as error:
        raise ValueError(str(error)) from error
    from lm_eval.__main__ import cli_evaluate

    arguments = context.args or ["--help"]
    if arguments[0] not in ("ls", "validate"):
        options = arguments[arguments[0] == "run" :]
        default = [] if _config_names_a_model(options) else ["--model", "jaxinfer"]  # a later --model wins
        arguments = ["run", *default, *options]
        enable_compilation_cache()
    own, sys.argv = sys.argv, ["lm-eval", *arguments]  # it takes them in no other way
    try:
        cli_evaluate()
    finally:
        sys.argv = own


def _config_names_a_model(options: list[str]) -> bool:
    from lm_eval.config.evaluate_config import EvaluatorConfig

    parser = argparse.ArgumentParser(prog="jaxinfer eval", add_help=False)
    parser.add_argument("--config", "-C")
    path = parser.parse_known_args(options)[0].config
    return path is not None and "model" in EvaluatorConfig.load_yaml_config(path)
