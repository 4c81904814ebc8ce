"""The rotary embedding that a config.json describes."""

import dataclasses
import math

import numpy as np

from jax_attn._src.models.fields import Json, flag, need, real, section, size


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: np.ndarray  # [head_dim / 2], in radians a token
    max_length: int
    gain: float = 1.0  # It multiplies q and k.


def parse(given: Json, head_dim: int) -> Rope:
    """transformers 4 keeps the base beside `rope_scaling`, and 5 keeps everything in `rope_parameters`."""
    key = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    own = section(given, key)
    rope = given | section(given, "rope_parameters") | own
    kind = own.get("rope_type", own.get("type", "default"))
    need(f"the RoPE type in {key}", kind, "default", "linear", "dynamic", "llama3", "yarn")
    need("partial_rotary_factor", rope.get("partial_rotary_factor"), None, 1)
    base, length = real(rope, "rope_theta", 10000), size(given, "max_position_embeddings")
    plain = 1 / np.float32(base) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    if kind in ("default", "dynamic"):  # Dynamic scaling starts only past max_position_embeddings.
        return Rope(plain, length)
    if kind == "linear":
        return Rope(plain / real(rope, "factor"), length)
    trained = real(rope, "original_max_position_embeddings", length)
    if kind == "yarn":
        return _yarn(rope, plain, base, trained, length)
    # Llama 3 slows only the waves that made few turns in the length that it was first trained on.
    turns = plain * trained / math.tau
    kept = np.interp(turns, [real(rope, "low_freq_factor"), real(rope, "high_freq_factor")], [0, 1])
    return Rope(kept * plain + (1 - kept) * (plain / real(rope, "factor")), length)


def _yarn(rope: Json, plain: np.ndarray, base: float, trained: float, length: int) -> Rope:
    """It too slows the slow waves, but by a ramp over their index, and it sharpens the softmax."""
    factor = real(rope, "factor", length / trained)
    tuned = {key: value for key, value in rope.items() if value}  # Here 0 stands for the default.

    def wave_that_makes(turns: float) -> float:
        return len(plain) * math.log(trained / (turns * math.tau), base)

    def gain(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = wave_that_makes(real(tuned, "beta_fast", 32)), wave_that_makes(real(tuned, "beta_slow", 1))
    if flag(rope, "truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    weighted = tuned.keys() >= {"mscale", "mscale_all_dim"}
    usual = gain(real(rope, "mscale")) / gain(real(rope, "mscale_all_dim")) if weighted else gain()
    return Rope(
        plain * (1 - slowed + slowed / factor),
        max(length, int(trained * factor)),  # Qwen leaves max_position_embeddings at the trained length.
        real(rope, "attention_factor", usual),
    )
