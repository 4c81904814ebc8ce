"""The suites that need no file. Those built on parity's workloads import them late: they load torch."""

import itertools

from bench._src.shape import Shape
from bench._src.suites.suite import MAX_SEQUENCES, MLA, Field, Suite, uniform

MAX_STEPS = 2**17
PREFILL_HEADS = ((32, 8), (20, 4), (64, 8), (32, 32))
PREFILL_LENGTHS = tuple(2**power for power in range(7, 16))
CHUNKS = (512, 2048)
PREFIXES = (8192, 32768, 131072)


def kvcache_steps(*, batch: int = 4, length: tuple[int, ...] = (1024,), **model: Field) -> Suite:
    last, *others = length
    if others:
        raise ValueError("--length takes one number with --suite=kvcache-steps: that of the last step")
    if last > MAX_STEPS or batch * last > MAX_SEQUENCES:
        raise ValueError(f"--length is at most {MAX_STEPS:,}, and --batch times --length {MAX_SEQUENCES:,}")
    # Every step has the last one's pool and table, as in a server, so all share one compilation.
    width = -(-last // uniform(batch, 1, last, **model).page_size)
    fields = {"append": True, "pool_pages": batch * width, "table_width": width, **model}
    cases = [uniform(batch, 1, step, **fields) for step in range(1, last + 1)]
    about = f"Batch {batch}: append one token, then attend, at every length from 1 to {last:,}."
    return Suite("kvcache-steps", about, cases)


def decode_grid(**model: Field) -> Suite:
    from parity._tools import workloads

    def case(batch: int, kv_len: int, q_heads: int, kv_heads: int) -> Shape:
        return uniform(batch, 1, kv_len, append=True, **{"q_heads": q_heads, "kv_heads": kv_heads} | model)

    heads = [(model["q_heads"], model["kv_heads"])] if "q_heads" in model else workloads.GRID_HEADS
    one_token = case(1, 1, *heads[0])
    head_bytes = one_token.kv_bytes // (2 * one_token.kv_heads)
    cases = [case(*point) for point in workloads.grid_points(heads, head_bytes)]
    about = "The grid of aiconfigurator's decode tables, up to 4 GiB of KV: append one token, then attend."
    return Suite("decode-grid", about, cases, tuple(case(*at).name for at in workloads.GRID_LANDMARKS[:4]))


def prefill_grid(**model: Field) -> Suite:
    whole = [(batch, n, n) for batch in (1, 4, 16) for n in PREFILL_LENGTHS if batch * n <= 2**16]
    chunks = [(1, chunk, prefix + chunk) for chunk, prefix in itertools.product(CHUNKS, PREFIXES)]
    heads = [{}] if "q_heads" in model else [{"q_heads": q, "kv_heads": kv} for q, kv in PREFILL_HEADS]
    cases = [uniform(batch, q, kv, **each, **model) for each in heads for batch, q, kv in whole + chunks]
    about = "Causal prefill of 128 to 32,768 tokens, and chunks of 512 and 2,048 on a cached prefix."
    return Suite("prefill-grid", about, cases, tuple(uniform(1, n, n, **model).name for n in (1024, 4096)))


def flashinfer_prefill() -> Suite:
    from parity._tools import workloads

    cases = [
        Shape(
            name=case.name.removeprefix("prefill/"),
            q_lens=case.query_counts,
            kv_lens=case.kv_lens,
            q_heads=case.q_heads,
            kv_heads=case.kv_heads,
            pool_pages=sum(case.page_counts) + case.spare_pages,
        )
        for case in workloads.prefill("full")
    ]
    about = (
        "FlashInfer-Bench's 19 causal prefill calls, each as served and as recorded. "
        "The record has no per-sequence lengths, so each total is split by a seeded rule."
    )
    return Suite("flashinfer-prefill", about, cases)


def open_models() -> Suite:
    llama: dict[str, Field] = {"q_heads": 40, "attention_chunk": 8192}
    gemma: dict[str, Field] = {"q_heads": 16, "head_dim": 256, "causal": False, "range_block": 256}
    cases = [
        uniform(128, 1, 8192, name="mla-decode-16-heads", q_heads=16, **MLA),
        uniform(128, 1, 8192, name="mla-decode-128-heads", q_heads=128, **MLA),
        uniform(1, 4096, 4096, name="mla-prefill", q_heads=128, kv_heads=128, head_dim=192, v_head_dim=128),
        uniform(32, 1, 30000, name="chunked-decode", **llama),
        uniform(1, 16384, 16384, name="chunked-prefill", **llama),
        uniform(1, 4096, 4096, name="image-blocks", **gemma),
        uniform(16, 31, 4096, name="draft-trees", tree=True),
    ]
    about = "DeepSeek-V3's two forms, Llama 4's chunks, blocks as Gemma 3's images have, and trees of drafts."
    return Suite("open-models", about, cases, tuple(case.name for case in cases[:2]))


def interpreted() -> Suite:
    cases = [
        uniform(4, 1, 129, q_heads=4, kv_heads=1, append=True),
        uniform(1, 154, 154, q_heads=5, kv_heads=1),
        Shape(name="mixed", q_lens=(1, 70, 6), kv_lens=(130, 70, 321), q_heads=8, kv_heads=2, append=True),
    ]
    about = "Small cases on which the Pallas kernels run in the interpreter: checked, and never timed."
    return Suite("interpreted", about, cases, interpret=True)
