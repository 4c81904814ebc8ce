"""The rotary embedding that a config.json describes."""

import dataclasses
import math

import numpy as np

from jax_attn._src.models.files import Json

_NEEDED = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: np.ndarray  # [head_dim / 2], in radians a token
    max_length: int
    gain: float = 1.0  # It multiplies q and k.


def parse(given: Json, head_dim: int) -> Rope:
    """transformers 4 keeps the base beside `rope_scaling`, and 5 keeps everything in `rope_parameters`."""
    own = given.get("rope_scaling") or given.get("rope_parameters") or {}
    merged = given | (given.get("rope_parameters") or {}) | own
    rope: Json = {key: value for key, value in merged.items() if value is not None}
    kind = own.get("rope_type", own.get("type", "default"))
    for key in (key for key in _NEEDED.get(kind, ()) if key not in rope):
        raise ValueError(f"{key} is missing, and the RoPE type {kind!r} needs it")
    base, length = rope.get("rope_theta", 10000), given["max_position_embeddings"]
    plain = 1 / np.float32(base) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    if kind in ("default", "dynamic"):  # Dynamic scaling starts only past max_position_embeddings.
        return Rope(plain, length)
    if kind == "linear":
        return Rope(plain / rope["factor"], length)
    trained = rope.get("original_max_position_embeddings") or length
    if kind == "yarn":
        return _yarn(rope, plain, base, trained, length)
    # Llama 3 slows only the waves that made few turns in the length that it was first trained on.
    turns = plain * trained / math.tau
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return Rope(kept * plain + (1 - kept) * (plain / rope["factor"]), length)


def _yarn(rope: Json, plain: np.ndarray, base: float, trained: float, length: int) -> Rope:
    """It too slows the slow waves, but by a ramp over their index, and it sharpens the softmax."""
    factor = rope.get("factor", length / trained)
    tuned = {key: value for key, value in rope.items() if value}  # Here 0 stands for the default.

    def wave_that_makes(turns: float) -> float:
        return len(plain) * math.log(trained / (turns * math.tau), base)

    def gain(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = wave_that_makes(tuned.get("beta_fast", 32)), wave_that_makes(tuned.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    weighted = tuned.keys() >= {"mscale", "mscale_all_dim"}
    usual = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if weighted else gain()
    return Rope(
        plain * (1 - slowed + slowed / factor),
        max(length, int(trained * factor)),  # Qwen leaves max_position_embeddings at the trained length.
        rope.get("attention_factor", usual),
    )
