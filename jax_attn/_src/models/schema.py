"""The types of the keys in a checkpoint's JSON that the decoder reads."""

from typing import Annotated, Literal

import pydantic

from jax_attn._src.models.files import Json


def _whole(value: object) -> object:
    """Some programs write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


type Integer = Annotated[int, pydantic.BeforeValidator(_whole)]
type Size = Annotated[Integer, pydantic.Field(gt=0)]
type Flag = Literal[True, False, 0, 1]
type RopeType = Literal["default", "linear", "dynamic", "llama3", "yarn"]


class _Keys(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    @classmethod
    def checked(cls, given: Json) -> Json:
        """Those of its keys that are given. Raises ValueError, naming the first that is wrong."""
        try:
            return cls.model_validate(given).model_dump(exclude_unset=True)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
        value = "missing" if fault["type"] == "missing" else repr(fault["input"])
        raise ValueError(f"{'.'.join(map(str, fault['loc']))} is {value}: {fault['msg']}")


class Generation(_Keys):
    eos_token_id: Annotated[
        list[Integer] | None,
        pydantic.BeforeValidator(lambda ids: [ids] if type(ids) in (int, float) else ids),
    ] = None


class _RopeNumbers(_Keys):
    rope_theta: pydantic.PositiveFloat | None = None
    partial_rotary_factor: Annotated[float, pydantic.Field(ge=1, le=1)] | None = None
    original_max_position_embeddings: pydantic.PositiveFloat | None = None


class _Rope(_RopeNumbers):
    rope_type: RopeType = "default"
    type: RopeType = "default"
    factor: pydantic.PositiveFloat | None = None
    low_freq_factor: pydantic.PositiveFloat | None = None
    high_freq_factor: pydantic.PositiveFloat | None = None
    attention_factor: pydantic.PositiveFloat | None = None
    beta_fast: pydantic.NonNegativeFloat | None = None
    beta_slow: pydantic.NonNegativeFloat | None = None
    mscale: pydantic.NonNegativeFloat | None = None
    mscale_all_dim: pydantic.NonNegativeFloat | None = None
    truncate: Flag | None = None


class _Kind(_Keys):
    model_type: Literal["llama", "mistral", "qwen2", "qwen3"]


# `_Kind` comes last so that its key is checked first: another kind of model has other keys too.
class Model(Generation, _RopeNumbers, _Kind):
    architectures: list[str] | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    quantization_config: None = None
    num_hidden_layers: Size
    hidden_size: Size
    intermediate_size: Size
    vocab_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size | None = None
    rms_norm_eps: pydantic.PositiveFloat | None = None
    attention_bias: Flag | None = None
    mlp_bias: Flag | None = None
    tie_word_embeddings: Flag | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    use_sliding_window: Flag | None = None
    sliding_window: Integer | None = None
    max_window_layers: Integer | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
