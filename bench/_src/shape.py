"""A benchmark case: the sizes of one call. It is what `list` prints and what `--cases` reads."""

import dataclasses
import math
import operator
import re

FP8 = {"fp8": "float8_e4m3fn", "float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2"}
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4} | dict.fromkeys(FP8, 1)
MAX_BATCH = 2**16
MAX_LENGTH = 2**31 - 1
LIMITS = {"q_heads": 1024, "kv_heads": 1024, "head_dim": 1024, "page_size": 2**14}
OPTIONAL_LIMITS = {"v_head_dim": 1024, "attention_chunk": 2**29, "range_block": 2**29}
MAX_NODES = 1024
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
        for dtype in self.dtype, self.cache_dtype:
            if dtype not in ITEM_BYTES:
                raise ValueError(f"dtype {dtype!r} is unknown; choose from: {', '.join(ITEM_BYTES)}")
        _printable("name", self.name)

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
    def out_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def token_bytes(self) -> int:
        """Of one token's K and V."""
        return (
            self.kv_heads
            * (self.head_dim + (0 if self.latent else self.out_dim))
            * ITEM_BYTES[self.cache_dtype]
        )

    @property
    def kv_bytes(self) -> int:
        return sum(self.kv_lens) * self.token_bytes

    @property
    def outline(self) -> str:
        """The sizes in a few characters, such as b4-kv1024-h32x8. Lengths are the longest."""
        queries = "" if self.decode else f"-q{max(self.q_lens)}"
        names = "fp8", "softcap", "sinks", "alibi", "latent", "attention_chunk", "range_block", "tree"
        options = "".join(f"-{name}" for name in names if getattr(self, name))
        return f"b{self.batch}{queries}-kv{max(self.kv_lens)}-h{self.q_heads}x{self.kv_heads}{options}"


def _printable(field: str, text: str) -> None:
    if CONTROL.search(text):
        raise ValueError(f"{field} {text!r} holds a control character")


def _within(field: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise ValueError(f"{field} holds {value}; it must be from {least} to {most:,}")
