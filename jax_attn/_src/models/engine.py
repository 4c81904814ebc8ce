"""Generation with continuous batching, chunked prefill and forks. It is a reference, not a server."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_attn._src.cache.counts import count
from jax_attn._src.models.config import Config
from jax_attn._src.models.decoder import Decoder, Implementation
from jax_attn._src.models.sampling import Sampling, draw
from jax_attn.cache import OutOfPages, PageAllocator, PagedKVCache, Step, StepBuilder


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    generated: list[int] = dataclasses.field(default_factory=list)  # with the end-of-sequence token
    finished: bool = False
    preemptions: int = 0
    logprobs: list[float] = dataclasses.field(default_factory=list)  # of `generated`
    sampling: Sampling = dataclasses.field(default_factory=Sampling)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.generated


class Engine:
    """Serves requests in the order of their arrival, at most `max_batch` and `max_tokens` tokens a step.

    When pages run out, the latest request gives its pages up, and is computed again later.
    The pool has the memory of `num_pages` pages of every layer; window layers give theirs back early. A
    request must fit it whole. Prefixes that requests share are computed once. The default sizes compile at
    most seven programs, and as many for steps that sample. A `kv_dtype` of int8 or FP8 makes a scaled pool.
    """

    def __init__(
        self,
        decoder: Decoder,
        *,
        num_pages: int,
        page_size: int = 64,
        max_batch: int = 64,
        max_tokens: int = 512,
        kv_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
    ) -> None:
        self._decoder, self._implementation = decoder, implementation
        self._num_pages, self._tables = count("num_pages", num_pages), len(decoder.groups or [None])
        self._pages = PageAllocator(num_pages * self._tables, page_size, decoder.groups)
        self._builder = StepBuilder(
            min(num_pages, -(-decoder.config.max_length // page_size)),
            _up_to(count("max_batch", max_batch), StepBuilder.batch_sizes),
            _up_to(count("max_tokens", max_tokens), StepBuilder.token_counts),
        )
        self._cache = decoder.new_cache(self._pages.num_pages, page_size, decoder.groups, kv_dtype)
        self._queue: list[Request] = []  # The ones that have pages come first.
        self._forks: dict[Request, list[Request]] = {}  # They join the queue when its prompt is cached.

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self._queue)

    def add(self, prompt: Sequence[int], max_new_tokens: int) -> Request:
        """Queues a prompt of token ids for greedy decoding, at any time, and returns its request.

        The request's `generated` and `logprobs` grow until it is `finished`. `preemptions` counts how often
        it gave up its pages.
        """
        return self.sample(prompt, max_new_tokens, temperature=0)[0]

    def sample(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        n: int = 1,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> list[Request]:
        """Queues `n` samples of a prompt, which is computed once and forked before its last token.

        A temperature of 0 is greedy. `logprobs` are those of the logits over the temperature, or over 1 if it
        is 0, before top-p. Steps that sample use `share_prefixes`.
        """
        prompt = [count("a token id", token, 0) for token in prompt]
        first, *forks = (
            Request(list(prompt), max_new_tokens, sampling=Sampling.of(temperature, top_p, seed, prompt, i))
            for i in range(count("n", n))
        )
        pages_needed(first, self._decoder.config, self._pages.page_size, self._num_pages)
        self._queue.append(first)
        if forks:
            self._forks[first] = forks
        return [first, *forks]

    def update_weights(self, decoder: Decoder) -> None:
        """Goes on with another decoder of the same model, and uses no key or value of the old one again.

        Unfinished requests keep their tokens, which are computed anew.
        """
        old, new = (
            jax.tree.map(lambda weight: (weight.shape, weight.dtype), own) for own in (self._decoder, decoder)
        )
        if old != new:
            raise ValueError(
                "decoder must have the config, mesh, shapes and dtype of the one that it replaces"
            )
        for request in self._queue:
            if request in self._pages:
                self._preempt(request)
        self._pages.reset_prefix_cache()
        self._decoder = decoder

    def step(self) -> list[Request]:
        """Runs the model once, and returns the requests that got a token."""
        if not (chunks := self._schedule()):
            return []
        step = self._builder.build(self._pages, chunks)
        sampling = Sampling.batch([request.sampling for request in chunks], len(step.last_rows))
        drawn, self._cache = next_tokens(self._decoder, self._cache, step, self._implementation, sampling)
        advanced = []
        for request, token, logprob in zip(chunks, *(each.tolist() for each in drawn), strict=False):
            self._pages.publish(request, request.tokens)
            self._pages.release_behind(request)
            if self._pages.length(request) == len(request.tokens):
                self._take(request, token, logprob)
                advanced.append(request)
        return advanced

    def _take(self, request: Request, token: int, logprob: float) -> None:
        if token < 0:
            raise FloatingPointError(
                "the logits are not finite: the weights are damaged, or overflow this dtype"
            )
        request.generated.append(token)
        request.logprobs.append(logprob)
        if token in self._decoder.config.stop_tokens or len(request.generated) == request.max_new_tokens:
            request.finished = True
            self._pages.free(request)
            self._queue.remove(request)

    def _schedule(self) -> dict[Request, list[int]]:
        """The tokens that each request computes in this step, with their pages allocated."""
        chunks, room = {}, max(self._builder.token_counts)
        for request in itertools.islice(self._queue, max(self._builder.batch_sizes)):  # It sees new forks.
            if not room or not (request in self._pages or self._admit(request)):
                break
            chunk = request.tokens[self._pages.length(request) :]
            if request in self._forks:  # Each fork computes the prompt's last token, for logits of its own.
                if len(chunk) == 1:
                    self._fork(request)
                else:
                    del chunk[-1]
            del chunk[room:]
            if not self._grow(request, len(chunk)):
                break
            chunks[request], room = chunk, room - len(chunk)
        return chunks

    def _fork(self, request: Request) -> None:
        after = self._queue.index(request) + 1
        self._queue[after:after] = forks = self._forks.pop(request)
        for fork in forks:
            self._pages.fork(request, fork)

    def _admit(self, request: Request) -> bool:
        """Only if all its tokens fit, or its prefill would be thrown away."""
        reused = self._pages.add(request, request.tokens)
        if len(request.tokens) - reused > self._pages.free_pages // self._tables * self._pages.page_size:
            self._pages.free(request)
        return request in self._pages

    def _grow(self, request: Request, tokens: int) -> bool:
        while True:
            try:
                self._cache = self._cache.copy_pages(self._pages.grow(request, tokens))
            except OutOfPages:
                latest = next(other for other in reversed(self._queue) if other in self._pages)
                if latest is request:  # It waits for an earlier one to finish, or to take its pages.
                    return False
                self._preempt(latest)
            else:
                return True

    def _preempt(self, request: Request) -> None:
        self._pages.free(request)
        request.preemptions += 1


def pages_needed(request: Request, config: Config, page_size: int, num_pages: int | None = None) -> int:
    """At its longest. Raises ValueError if the model, or a pool of `num_pages`, cannot serve the request."""
    if not request.prompt:
        raise ValueError("the prompt has no tokens; it needs at least one")
    if max(request.prompt) >= config.vocabulary:
        raise ValueError(
            f"the prompt has token {max(request.prompt)}, and the vocabulary has {config.vocabulary}"
        )
    length = (
        len(request.prompt) + count("max_new_tokens", request.max_new_tokens) - 1
    )  # The last is not cached.
    what = f"a prompt of {len(request.prompt):,} token(s) with max_new_tokens {request.max_new_tokens:,}"
    if length > config.max_length:
        raise ValueError(f"{what} passes the model's context of {config.max_length:,}")
    pages = -(-length // page_size)
    if num_pages is not None and pages > num_pages:
        raise ValueError(f"{what} needs {pages:,} pages of {page_size}, and num_pages is {num_pages:,}")
    return pages


@functools.partial(jax.jit, static_argnames="implementation", donate_argnames="cache")
def next_tokens(
    decoder: Decoder,
    cache: PagedKVCache,
    step: Step,
    implementation: Implementation,
    sampling: Sampling | None = None,
) -> tuple[tuple[Array, Array], PagedKVCache]:
    """The tokens and their log-probabilities. A token of -1 stands for logits that are not finite."""
    logits, cache = decoder(cache, step, implementation=implementation, share_prefixes=sampling is not None)
    tokens, logprobs = draw(logits, step.positions[step.last_rows], sampling)
    return (jnp.where(jnp.isfinite(logits).all(-1), tokens, -1), logprobs), cache


def _up_to(largest: int, sizes: Sequence[int]) -> tuple[int, ...]:
    return *(size for size in sizes if size < largest), largest
