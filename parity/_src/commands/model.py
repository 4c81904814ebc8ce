"""`attn-parity model`."""

import jax
import numpy as np
import rich
import rich.table

from jax_attn._tools import Request, Text, checkpoint, cli, pages_needed
from parity._src.commands import model_errors
from parity._src.commands.model_errors import Errors
from parity._src.result import FORMAT_VERSION


def run(
    model: str, prompt: str, steps: int, dtype: str | None, implementation: str | None, as_json: bool
) -> cli.Exit:
    dtype = dtype or checkpoint.default_dtype(implementation)
    with cli.bad_input(ValueError):
        config, tokens = checkpoint.read_config(model), Text(model).encode(prompt)
        pages_needed(Request(tokens, steps + 1), config, model_errors.PAGE_SIZE)
        decoder = checkpoint.load(model, dtype=dtype)
    device = jax.devices()[0].device_kind
    cli.progress(f"{model} in {dtype} on {device}: {len(tokens)} prompt token(s) and {steps} step(s)")
    with cli.bad_input(NotImplementedError):
        errors = model_errors.compare(model, decoder, tokens, steps, implementation)
    if as_json:
        step, layer = errors.failures[0] if errors.failures else (None, None)
        record = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "dtype": dtype,
            "passed": not errors.failures,
            "step": step,
            "layer": layer,
            "errors": errors.ours.tolist(),
            "allowance": errors.allowance.tolist(),
            "same_tokens": errors.same_tokens.tolist(),
        }
        print(cli.to_json(record))
    else:
        _show(errors)
    return cli.Exit.MISMATCH if errors.failures else cli.Exit.SUCCESS


def _show(errors: Errors) -> None:
    layers = [*map(str, range(len(errors.allowance) - 1)), "logits"]
    shares = np.nan_to_num(errors.ours / errors.allowance, nan=np.inf, posinf=np.inf)
    by_layer = rich.table.Table("Layer", "Largest error", "At step", "Allowance", "Used", box=None)
    for layer, step in enumerate(shares.argmax(axis=0)):
        figures = f"{errors.ours[step, layer]:.2e}", str(step), f"{errors.allowance[layer]:.2e}"
        by_layer.add_row(layers[layer], *figures, f"{shares[step, layer]:.0%}")
    by_step = rich.table.Table("Step", "Logits' error", "Closest layer", "Used", "Greedy token", box=None)
    for step, layer in enumerate(shares.argmax(axis=1)):
        token = "same" if errors.same_tokens[step] else "differs"
        by_step.add_row(
            str(step), f"{errors.ours[step, -1]:.2e}", layers[layer], f"{shares[step, layer]:.0%}", token
        )
    rich.print(by_layer, "", by_step)
    print("\nErrors are relative to transformers in float32. Step 0 is the prompt.")
    for step, layer in errors.failures[:1]:
        print(f"Mismatch: first at step {step}, layer {layers[layer]}.")
    if not errors.failures:
        print(f"Passed: at most {shares.max():.0%} of the allowance was used.")
