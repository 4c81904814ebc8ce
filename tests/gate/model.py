"""A decode step of the reference model, for H100s."""

import dataclasses

import jax

import jax_attn
from jax_attn._src.models import engine
from jax_attn._src.models.decoder import AXIS
from jax_attn._tools import Config, Decoder, checkpoint
from jax_attn.cache import PagedKVCache, Step
from tests.gate.devices import described

SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "vocab_size": 1024,
}


@dataclasses.dataclass(frozen=True)
class ModelStep:
    devices: int
    card: str = "H100"

    def lower(self):
        devices, config = self.devices, Config.parse({"model_type": "qwen3", **SIZES})
        mesh = jax.sharding.Mesh(described(self.card, devices), AXIS)
        shared = (mesh, AXIS) if devices > 1 else (None, None)

        def array(shape, dtype, *spec):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

        def weights(shapes, *stacked):
            return {
                name: array(
                    (*stacked, *shape), "bfloat16", *checkpoint._spec(name, (*stacked, *shape), devices)
                )
                for name, shape in shapes.items()
            }

        decoder = Decoder(
            weights(config.outer_shapes), weights(config.layer_shapes, config.layers), config, shared[0]
        )
        pool, row = array((4, 8192, 64, 8, 128), "bfloat16", None, None, None, AXIS), array((32,), "int32")
        step = Step(array((32, 64), "int32"), row, None, row, row, row)
        return engine.next_tokens.lower(
            decoder, PagedKVCache(pool, pool, *shared), step, jax_attn.Pallas(gpu=self.card)
        )
