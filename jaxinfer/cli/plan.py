"""`jaxinfer plan`."""

import dataclasses
from typing import Annotated

import typer

from jaxinfer.api.placement import plan_placement
from jaxinfer.cli import options as opt
from jaxinfer.cli.console import print_json


def plan(
    model: Annotated[
        str, typer.Option(help="A preset such as Qwen3.5-397B-A17B, a config file or a checkpoint.")
    ] = opt.DEFAULT_MODEL,
    ep: opt.Ep = 1,
    tp: opt.Tp = 1,
    dcp: opt.Dcp = 1,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "bfloat16",
    quantization: opt.Quantization = None,
    kv_cache_dtype: opt.CacheDType = "auto",
    device_gb: Annotated[float, typer.Option(min=0.001, help="One device's memory.")] = 80,
    max_num_seqs: Annotated[int, typer.Option(help="The most sequences that run at once.")] = 64,
    num_speculative_tokens: opt.Drafts = 0,
    as_json: opt.AsJson = False,
) -> None:
    """Show what each device of a mesh would hold. Needs no devices and downloads no weights."""
    placement = plan_placement(
        model,
        ep=ep,
        tp=tp,
        dcp=dcp,
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        device_memory=device_gb * 1e9,
        max_num_seqs=max_num_seqs,
        num_speculative_tokens=num_speculative_tokens,
    )
    if as_json:
        print_json(dataclasses.asdict(placement), indent=2)
    else:
        print(placement)
