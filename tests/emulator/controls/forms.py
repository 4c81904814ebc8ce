"""An instruction's form: its opcode, less what only says how wide or how cached, or repeats a default."""

import dataclasses
import re

from parity._src.cases import options
from parity._src.cases.case import Case
from tests import emulator
from tests.emulator import cases, syntax

_DROPPED = (
    r"[bus](8|16|32|64)|pred|v[248]|x\d+|[1-5]d|m64n\d+k(16|32)|m8n8",  # types that are not real, and sizes
    r"L[12]::\w+|c[ag]",  # cache hints
    r"sync(?=\.aligned)|aligned|tile|uni|row|col",
)
_DEFAULTS = (
    (r"::(cta|entry)", ""),
    (r"^(mbarrier.*)\.(release|acquire)\.cta", r"\1"),
    (r"^ld\.global\.gpu\.acquire", "ld.acquire.gpu.global"),
    (r"^(add|sub|mul)\.rn", r"\1"),
    (r"^(ld|st|mov|selp)\b(.*)\.f(32|64)$", r"\1\2"),
    (r"^setp\.\w+(\.(and|or|xor))?", "setp"),
)


def form(opcode):
    opcode = re.sub(rf"\.({'|'.join(_DROPPED)})(?=\.|$)", "", opcode)
    for pattern, replacement in _DEFAULTS:
        opcode = re.sub(pattern, replacement, opcode)
    if opcode.startswith("atom"):  # Its modifiers come in any order.
        return ".".join(["atom", *sorted(opcode.split(".")[1:])])
    return opcode


def executed(launches):
    return {form(opcode) for launch in launches for opcode in launch.by_opcode}


_PLAIN = Case(name="", kv_lens=(150, 0, 37), q_heads=10, kv_heads=2, head_dim=64, append=True)
_OPTIONS = {"softcap": 1.5, "alibi": "batch", "sinks": True, "num_splits": 3, "window_size": (60, 5)}
_E4M3, _E5M2 = ({"kv_dtype": f"float8_{name}", "kv_scales": "heads"} for name in ("e4m3fn", "e5m2"))
_PREFILL, _HALF = {"q_lens": (21, 2, 9)}, {"dtype": "float16"}
_LATENT = options.MLA | {"q_heads": 64}
_TRAINING = _PREFILL | {"packed": True, "append": False, "gradients": True}
# Between them: each kernel, each way to load, and each conversion.
_OURS = (
    ("H100", _E4M3),
    ("H100", _HALF | _E5M2 | _OPTIONS | {"q_lens": (3, 0, 4), "tree_columns": 4, "window_size": (-1, -1)}),
    ("H100", {"kv_lens": (150,) * 20, "q_lens": (4,) * 20}),  # with the body for prompts
    ("A100", _E4M3 | _OPTIONS | {"page_size": 12}),
    ("H100", _PREFILL | _OPTIONS | _E4M3),
    ("H100", _PREFILL | {"traced_scale": True}),
    ("H100", _PREFILL | _HALF | {"page_size": 12, "head_dim": 128}),
    ("A100", _PREFILL | _HALF | _OPTIONS | _E4M3),
    ("L40S", _PREFILL | _E5M2 | {"key_range": "scattered"}),
    ("H100", {"kv_dtype": "int8", "scale_groups": 2, "topk": 9}),
    ("H100", _PREFILL | _E4M3 | {"dtype": "float8_e4m3fn"}),
    ("H100", _LATENT | {"packed_latent": True, "topk": 9}),
    ("H100", _TRAINING),
    ("A100", _TRAINING),
    ("B200", _PREFILL | {"append": False}),
    ("B200", _LATENT | {"append": False}),
    ("B200", _LATENT | _PREFILL | {"append": False}),
)


def ours():
    """Those in the PTX that a sample of cases launches, whether or not the case reaches them."""
    found = set()
    for gpu, fields in _OURS:
        for ptx in _launched(dataclasses.replace(_PLAIN, **fields), gpu):
            found |= {form(each.opcode) for each in syntax.parse(ptx).statements}
    return found


def _launched(case, gpu):
    seen = []  # The worker gets one copy of this, for both closures.

    def run():
        cases.judge(case, cases.implementation(gpu, case.head_dim))
        return seen

    return emulator.call(run, gpu=gpu, edit=lambda ptx: seen.append(ptx) or ptx)[0]
