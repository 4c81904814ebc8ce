"""Llama, Mistral, Qwen2 and Qwen3 in plain JAX. Weights keep their checkpoint's names, stacked by layer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_attn import Pallas
from jax_attn._src.models.config import Config
from jax_attn.cache import LayerGroups, PagedKVCache, Step

AXIS = "heads"

type Implementation = str | Pallas | None
type Weights = dict[str, Array]
type Carry = tuple[Array, PagedKVCache]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Decoder:
    outer: Weights  # the embedding, the last norm and the head
    layers: Weights
    config: Config = dataclasses.field(metadata={"static": True})
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def groups(self) -> LayerGroups | None:
        """None if no layer has a window."""
        windows = [keys and keys - 1 for count, keys in self.config.windows for _ in range(count)]
        return LayerGroups(windows) if set(windows) - {None} else None

    def new_cache(
        self,
        num_pages: int,
        page_size: int = 64,
        groups: LayerGroups | None = None,
        dtype: DTypeLike | None = None,
    ) -> PagedKVCache:
        return PagedKVCache.create(
            num_layers=self.config.layers,
            kv_heads=self.config.kv_heads,
            head_dim=self.config.head_dim,
            num_pages=num_pages,
            page_size=page_size,
            dtype=self._pool_dtype(dtype),
            mesh=self.mesh,
            axis=AXIS if self.mesh else None,
            groups=groups,
        )

    def __call__(self, cache: PagedKVCache, step: Step, **options: object) -> tuple[Array, PagedKVCache]:
        """The float32 [batch, vocabulary] logits after each sequence's last token, and the cache."""
        logits, cache, _ = self.with_states(cache, step, **options)
        return logits, cache

    def with_states(
        self, cache: PagedKVCache, step: Step, **options: object
    ) -> tuple[Array, PagedKVCache, Array]:
        """Also returns every layer's output, [layers, rows, hidden]. `options` are the attention's."""
        frequencies = jnp.float32(self.config.frequencies)[None, None]
        angles = step.positions.astype(jnp.float32)[:, None, None] * frequencies  # [rows, 1, head_dim / 2]
        cos, sin = (self.config.rope_gain * wave(angles) for wave in (jnp.cos, jnp.sin))

        # The cache is carried whole: scanning over its layers would copy it.
        def layer(window: int | None, carry: Carry, index: Array) -> tuple[Carry, Array]:
            x, cache = carry
            weights = {
                name: lax.dynamic_index_in_dim(w, index, keepdims=False) for name, w in self.layers.items()
            }
            # `index` is traced, so the window that `groups` would supply is too. A static one is cheaper.
            static = {"window_size": (window - 1, 0) if window else (-1, -1)}
            own = static | options if self.config.windows else options
            q, k, v = self._project(weights, self._norm(weights, "input_layernorm", x))
            out, cache = cache.attend(_rotate(q, cos, sin), _rotate(k, cos, sin), v, step, index, **own)
            x += _linear(weights, "self_attn.o_proj", out.reshape(len(x), -1))
            x += _mlp(weights, self._norm(weights, "post_attention_layernorm", x))
            return (x, cache), x

        embedding = self.outer["model.embed_tokens.weight"]
        x, first = embedding[step.tokens], 0
        states = []
        for count, window in self.config.windows or [(self.config.layers, None)]:
            indices = jnp.arange(first, first + count, dtype=jnp.int32)
            (x, cache), outputs = lax.scan(functools.partial(layer, window), (x, cache), indices)
            states.append(outputs)
            first += count
        x = self._norm(self.outer, "model.norm", x[step.last_rows])
        return (
            _matmul(x, self.outer.get("lm_head.weight", embedding), jnp.float32),
            cache,
            jnp.concatenate(states),
        )

    def _pool_dtype(self, given: DTypeLike | None) -> DTypeLike:
        own = self.outer["model.norm.weight"].dtype
        if given is not None and (dtype := jnp.dtype(given)) != own and dtype.itemsize > 1:
            raise ValueError(f"the cache's dtype is {dtype}; it must be the weights' {own}, int8 or FP8")
        return own if given is None else given

    def _project(self, weights: Weights, x: Array) -> list[Array]:
        def heads(name: str) -> Array:
            y = _linear(weights, f"self_attn.{name}_proj", x).reshape(len(x), -1, self.config.head_dim)
            normed = f"self_attn.{name}_norm.weight" in weights  # Qwen3's queries and keys
            return self._norm(weights, f"self_attn.{name}_norm", y) if normed else y

        return [heads(name) for name in "qkv"]

    def _norm(self, weights: Weights, name: str, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.config.norm_eps)
        return wide.astype(x.dtype) * jnp.broadcast_to(weights[f"{name}.weight"], x.shape)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _mlp(weights: Weights, x: Array) -> Array:
    gate, up = _linear(weights, "mlp.gate_proj", x), _linear(weights, "mlp.up_proj", x)
    return _linear(weights, "mlp.down_proj", jax.nn.silu(gate) * up)


def _linear(weights: Weights, name: str, x: Array) -> Array:
    y = _matmul(x, weights[f"{name}.weight"], x.dtype)
    return y + weights[f"{name}.bias"][None] if f"{name}.bias" in weights else y


def _matmul(x: Array, weight: Array, dtype: DTypeLike) -> Array:
    """A GPU would otherwise round float32 operands to 11 bits."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum("ri,oi->ro", x, weight, precision=precision, preferred_element_type=dtype)
