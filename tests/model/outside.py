"""Makes the same calls of the emulator's controls, without the append and without padding."""

import dataclasses

import torch

from bench._src.shape import FP8
from parity._src.cases.case import Case, Inputs
from tests.emulator.controls import flash_attn_4, vllm
from tests.model import calls
from tests.model.timing import H100

FA4, TRITON = "FlashAttention-4", "vLLM's Triton"
_CONTROLS = {FA4: flash_attn_4, TRITON: vllm}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Prepared(Case):
    prepared: Inputs

    def inputs(self, device="cpu"):
        return self.prepared


def kernels_for(shape, card=H100):
    """On Hopper, FlashAttention-4 has no FP8 and does not split keys. Both are given only plain masks."""
    masked = shape.topk or shape.tree or shape.range_block
    if masked or shape.quantized or shape.backward or shape.dtype in FP8:
        return []
    if shape.head_dim > 256:  # Its two blocks take 128 heads, and do not split the keys.
        return [FA4] * (card != H100 and shape.latent and shape.q_heads == 128 and not shape.fp8)
    if card != H100:  # Its decode would split the keys, which the controls do not run.
        return [FA4] * (not shape.fp8 and not shape.decode)
    return [FA4] * (not shape.fp8) + [TRITON] * (shape.fp8 or (shape.decode and shape.batch < 16))


def launches(kernel, shape, card=H100):
    # Its pages of a whole tile load by TMA, as packed keys do. On a B200, smaller ones need local memory.
    if shape.packed or card != H100:
        shape = dataclasses.replace(shape, page_size=128)
    *lists, pages = calls.metadata(dataclasses.replace(shape, append=False, empty_rows=0))
    table, kv_lens, cu_q_lens = map(torch.from_numpy, lists)
    q = torch.zeros(sum(shape.q_lens), shape.q_heads, shape.head_dim, dtype=getattr(torch, shape.dtype))
    stored = getattr(torch, FP8.get(shape.kv_dtype, shape.dtype))
    widths = shape.head_dim, shape.out_dim
    pools = (torch.zeros(pages, shape.page_size, shape.kv_heads, width, dtype=stored) for width in widths)
    case = _Prepared(
        **{name: getattr(shape, name) for name in ("name", "kv_lens", "q_heads", "kv_heads", "head_dim")},
        q_lens=None if shape.decode else shape.q_lens,
        **({"latent": True, "v_head_dim": shape.v_head_dim} if shape.latent else {}),
        softcap=shape.softcap,
        prepared=Inputs(q, *pools, table, kv_lens, None if shape.decode else cu_q_lens, None, None),
    )
    settings = {"sample": calls.sample_for(shape, card.name)} | ({"blocks": 2} if shape.latent else {})
    return _CONTROLS[kernel].attend(case, card.name, **settings).launches
