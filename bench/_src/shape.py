"""A benchmark case: the sizes of one call. It is what `list` prints and what `--cases` reads."""

import dataclasses
import math
import operator
import re

FP8 = {"fp8": "float8_e4m3fn", "float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2"}
QUERY_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4} | dict.fromkeys(FP8, 1)
ITEM_BYTES = QUERY_BYTES | {"int8": 1}
SCALE_BYTES = 4
MAX_BATCH = 2**16
MAX_LENGTH = 2**31 - 1
LIMITS = {"q_heads": 1024, "kv_heads": 1024, "head_dim": 1024, "page_size": 2**14, "topk_block_size": 2**14}
OPTIONAL_LIMITS = {"v_head_dim": 1024, "attention_chunk": 2**29, "range_block": 2**29, "topk": 2**16}
MAX_NODES = 1024
# The fields that a case's name shows where they are set.
NAMED = (
    *("softcap", "sinks", "alibi", "latent", "attention_chunk", "range_block", "tree"),
    *("token_scales", "batch_invariant", "packed", "backward"),
)
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclasses.dataclass(frozen=True)
class Published:
    """Someone else's measurement of a case."""

    latency_us: float
    device: str
    source: str

    def __post_init__(self) -> None:
        if not self.latency_us > 0:
            raise ValueError("the latency must be above 0")
        _printable("device", self.device)
        _printable("source", self.source)


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Shape:
    name: str = ""
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]  # The queries' own tokens included.
    q_heads: int
    kv_heads: int
    head_dim: int = 128
    v_head_dim: int | None = None  # V's. None is `head_dim`.
    latent: bool = False  # V is K's first channels.
    page_size: int = 64
    dtype: str = "bfloat16"
    kv_dtype: str | None = None  # None is `dtype`.
    causal: bool = True
    window_size: tuple[int, int] = (-1, -1)
    attention_chunk: int | None = None
    range_block: int | None = None  # By `key_range`, a query sees to the end of its block of so many tokens.
    tree: bool = False  # Each sequence's queries are a binary tree, level by level.
    softcap: float | None = None  # 0 is none too.
    sinks: bool = False  # One for each query head, like the slopes.
    alibi: bool = False
    append: bool = False  # Writing the queries' K and V to the cache is part of the call.
    pool_pages: int = 0  # The pool has at least this many pages,
    table_width: int = 0  # and the page table this many columns.
    forks: int = 1  # Each run of this many sequences has the same pages
    shared_len: int = 0  # for this many tokens, as far as they fill pages and precede every query.
    share_prefixes: bool = False  # Our backends are given that option.
    empty_rows: int = 0  # Our backends' batch is padded with so many sequences without queries or keys.
    token_scales: bool = False  # An FP8 pool has a scale for each token and head, as an int8 one always does.
    topk: int | None = None  # Each query selects its own block, and earlier ones up to this many in all.
    topk_block_size: int = 1
    batch_invariant: bool = False  # Our backends are given that option.
    packed: bool = False  # K and V lie end to end, without pages.
    backward: bool = False  # The call is the backward pass alone, for q, K and V.
    published: Published | None = None

    def __post_init__(self) -> None:
        if len(self.q_lens) != self.batch or not 1 <= self.batch <= MAX_BATCH:
            raise ValueError(
                f"q_lens has {len(self.q_lens):,} entries and kv_lens {self.batch:,}; "
                f"each needs one for every sequence, of which there can be 1 to {MAX_BATCH:,}"
            )
        if min(self.q_lens) < 1 or any(map(operator.gt, self.q_lens, self.kv_lens)):
            i, q, kv = next((i, *n) for i, n in enumerate(self.lengths) if not 1 <= n[0] <= n[1])
            raise ValueError(
                f"sequence {i} has {q} in q_lens and {kv} in kv_lens; "
                "it needs at least one query, and its KV length counts its queries"
            )
        _within("kv_lens", max(self.kv_lens), 1, MAX_LENGTH)
        _within("window_size", min(self.window_size), -1, MAX_LENGTH)
        _within("window_size", max(self.window_size), -1, MAX_LENGTH)
        _within("forks", self.forks, 1, MAX_BATCH)
        _within("empty_rows", self.empty_rows, 0, MAX_BATCH - self.batch)
        _within("shared_len", self.shared_len, 0, MAX_LENGTH)
        _within("pool_pages", self.pool_pages, 0, MAX_LENGTH)
        _within("table_width", self.table_width, 0, MAX_LENGTH // max(1, self.page_size))
        for field, limit in LIMITS.items():
            _within(field, getattr(self, field), 1, limit)
        for field, limit in OPTIONAL_LIMITS.items():
            if getattr(self, field) is not None:
                _within(field, getattr(self, field), 1, limit)
        if self.latent and (self.v_head_dim is None or self.v_head_dim > self.head_dim):
            raise ValueError(f"v_head_dim is {self.v_head_dim}; latent needs one of at most {self.head_dim}")
        if self.range_block and self.causal:
            raise ValueError("range_block lets a query see later keys, so causal must be false")
        if self.tree:
            _within("q_lens, with tree,", max(self.q_lens), 1, MAX_NODES)
        if not 0 <= (self.softcap or 0) < math.inf:
            raise ValueError(f"softcap is {self.softcap}; it must be a finite number, 0 or above")
        if self.q_heads % self.kv_heads:
            raise ValueError(f"{self.q_heads} query heads are not a multiple of {self.kv_heads} KV heads")
        for dtype, known in (self.dtype, QUERY_BYTES), (self.cache_dtype, ITEM_BYTES):
            if dtype not in known:
                raise ValueError(f"dtype {dtype!r} is unknown; choose from: {', '.join(known)}")
        _printable("name", self.name)
        if conflict := self._conflict():
            raise ValueError(conflict)

    def _conflict(self) -> str | None:
        """Of fields that do not go together."""
        if self.token_scales and ITEM_BYTES[self.cache_dtype] > 1:
            return f"token_scales needs a kv_dtype of int8 or fp8, and the pool is {self.cache_dtype}"
        if self.dtype in FP8 and self.quantized:
            return "FP8 queries need an FP8 pool without token_scales"
        if self.topk_block_size > 1 and not self.topk:
            return "topk_block_size needs topk"
        if self.backward and not self.packed:
            return "backward needs packed"
        if self.topk and (not self.causal or self.window_size != (-1, -1)):
            return "topk needs causal, and no window_size"
        if not (self.topk or self.packed):
            return None
        forks, narrow = self.forks > 1, ITEM_BYTES[self.cache_dtype] == 1
        if self.packed:
            field, others = "packed", {"append": self.append, "forks": forks, "an 8-bit dtype": narrow}
            names = "latent", "topk", "share_prefixes", "empty_rows", "pool_pages", "table_width"
            others |= {name: getattr(self, name) for name in names}
        else:
            field, others = (
                "topk",
                {"attention_chunk": bool(self.attention_chunk), "tree": self.tree, "forks": forks},
            )
        return next((f"{field} does not go with {name}" for name, on in others.items() if on), None)

    @property
    def batch(self) -> int:
        return len(self.kv_lens)

    @property
    def lengths(self) -> list[tuple[int, int]]:
        return list(zip(self.q_lens, self.kv_lens, strict=True))

    @property
    def decode(self) -> bool:
        return max(self.q_lens) == 1

    @property
    def shared_pages(self) -> int:
        return min(self.shared_len, *map(operator.sub, self.kv_lens, self.q_lens)) // self.page_size

    @property
    def cache_dtype(self) -> str:
        return self.kv_dtype or self.dtype

    @property
    def fp8(self) -> bool:
        return self.dtype in FP8 or self.kv_dtype in FP8

    @property
    def quantized(self) -> bool:
        """The pools are `jax_attn.Quantized`."""
        return self.token_scales or self.kv_dtype == "int8"

    @property
    def out_dtype(self) -> str:
        return "bfloat16" if self.dtype in FP8 else self.dtype

    @property
    def out_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def token_bytes(self) -> int:
        """Of one token's K and V."""
        widths = (self.head_dim,) if self.latent else (self.head_dim, self.out_dim)
        scales = len(widths) * SCALE_BYTES * self.quantized
        return self.kv_heads * (sum(widths) * ITEM_BYTES[self.cache_dtype] + scales)

    @property
    def kv_bytes(self) -> int:
        return sum(self.kv_lens) * self.token_bytes

    @property
    def outline(self) -> str:
        """The sizes in a few characters, such as b4-kv1024-h32x8. Lengths are the longest."""
        queries = "" if self.decode else f"-q{max(self.q_lens)}"
        options = "-fp8" * self.fp8 + "-queries" * (self.dtype in FP8) + "-int8" * (self.kv_dtype == "int8")
        options += "".join(f"-{name}" for name in NAMED if getattr(self, name))
        if self.topk:
            options += f"-top{self.topk}" + f"x{self.topk_block_size}" * (self.topk_block_size > 1)
        return f"b{self.batch}{queries}-kv{max(self.kv_lens)}-h{self.q_heads}x{self.kv_heads}{options}"


def _printable(field: str, text: str) -> None:
    if CONTROL.search(text):
        raise ValueError(f"{field} {text!r} holds a control character")


def _within(field: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise ValueError(f"{field} holds {value}; it must be from {least} to {most:,}")
