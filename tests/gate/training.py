"""The backward pass of a call, by its shapes and options."""

import dataclasses
import functools

import jax

import jax_attn
from tests.gate import devices


@dataclasses.dataclass(frozen=True)
class Training:
    card: str = "H100"
    tokens: int = 2**14
    batch: int = 1
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    v_head_dim: int | None = None
    page_size: int | None = None  # None is packed.
    dtype: str = "bfloat16"
    window_size: tuple[int, int] = (-1, -1)
    softcap: float | None = None
    traced: tuple[str, ...] = ()  # options to give as arrays
    x64: bool = False

    def __str__(self):
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return ",".join(f"{f.name}={getattr(self, f.name)}" for f in changed).replace(" ", "") or "default"

    def lower(self):
        """The forward's results are arguments, so its kernels are not compiled."""
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices.described(self.card), "gpu"), jax.P())
        array = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
        slots = (self.tokens // self.page_size, self.page_size) if self.page_size else (self.tokens,)
        widths = self.head_dim, self.v_head_dim or self.head_dim
        q, d_out = (array((self.tokens, self.q_heads, width), self.dtype) for width in widths)
        k, v = (array((*slots, self.kv_heads, width), self.dtype) for width in widths)
        tables = [(self.batch, slots[0]), (self.batch,)] if self.page_size else []
        metadata = [array(shape, "int32") for shape in (*tables, (self.batch + 1,))]
        types = {
            "scale": array((), "float32"),
            "v_scale": array((self.kv_heads,), "float32"),
            "alibi_slopes": array((self.q_heads,), "float32"),
            "key_range": array((self.tokens, 2), "int32"),
        }
        attend = functools.partial(
            jax_attn.paged_attention if self.page_size else jax_attn.varlen_attention,
            window_size=self.window_size,
            softcap=self.softcap,
            implementation=jax_attn.Pallas(gpu=self.card),
        )

        def forward(inputs, metadata, traced):
            return jax.vjp(lambda *inputs: attend(*inputs, *metadata, **traced), *inputs)[1]

        with jax.enable_x64(self.x64):
            backward = jax.eval_shape(
                forward, (q, k, v), metadata, {name: types[name] for name in self.traced}
            )
            backward = jax.tree.map(lambda x: array(x.shape, x.dtype), backward)
            return jax.jit(lambda backward, d_out: backward(d_out)).lower(backward, d_out)
