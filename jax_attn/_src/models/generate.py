"""What `attn-generate` does."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence

import jax

from jax_attn._src import cli
from jax_attn._src.models import check, checkpoint
from jax_attn._src.models.engine import Engine, Request, pages_needed
from jax_attn._src.models.text import Text

MAX_BATCH = 64


def generate(
    model: str,
    prompts: Sequence[str],
    *,
    max_new_tokens: int,
    dtype: str | None,
    kv_dtype: str | None,
    page_size: int,
    num_pages: int | None,
    implementation: str | None,
    tensor_parallel: int,
    checked: bool,
    chat: bool,
    as_json: bool,
) -> cli.Exit:
    with cli.bad_input(ValueError):  # The weights come last, so that a refusal is quick.
        config, text = checkpoint.read_config(model), Text(model)
        encoded = [text.encode(prompt, chat=chat) for prompt in prompts]
        needs = [pages_needed(Request(own, max_new_tokens), config, page_size, num_pages) for own in encoded]
        dtype = dtype or checkpoint.default_dtype("pallas" if checked else implementation)
        pallas = check.checking(implementation, config, dtype, kv_dtype, page_size) if checked else None
        decoder = checkpoint.load(model, dtype=dtype, tensor_parallel=tensor_parallel)
    # More pages than the requests can fill would only take memory.
    roomy = sum(sorted(needs)[-MAX_BATCH:])
    engine = Engine(
        decoder,
        num_pages=min(num_pages or roomy, roomy),
        page_size=page_size,
        max_batch=MAX_BATCH,
        kv_dtype=kv_dtype,
        implementation=pallas or implementation,
    )
    requests = [engine.add(own, max_new_tokens) for own in encoded]

    started = time.perf_counter()
    run = _Run(engine)
    try:
        with cli.bad_input(NotImplementedError, FloatingPointError), check.as_mismatch():
            for prompt, request in zip(prompts, requests, strict=True):
                pieces = text.continuation(request.prompt, run.tokens_of(request))
                if as_json:
                    line = {"prompt": prompt, "text": "".join(pieces), "token_ids": request.generated}
                    print(cli.to_json(line), flush=True)
                else:
                    for piece in itertools.chain(pieces, "\n"):
                        print(piece, end="", flush=True)
    except check.Mismatch as mismatch:
        if run.steps and not as_json:
            print(flush=True)
        cli.progress(f"attn-generate: in step {run.steps}, {mismatch}")
        return cli.Exit.MISMATCH
    seconds, tokens = time.perf_counter() - started, sum(len(request.generated) for request in requests)
    preemptions = sum(request.preemptions for request in requests)
    dtypes = f"{dtype} with a scaled {kv_dtype} cache" if kv_dtype else dtype
    cli.progress(
        f"{tokens:,} token(s) in {seconds:.1f} s, compilation included: {tokens / seconds:,.1f} tokens/s "
        f"in {dtypes} on {jax.devices()[0].device_kind}, with {preemptions} preemption(s)"
    )
    if pallas:
        cli.progress(check.summary(pallas, config, run.steps))
    return cli.Exit.SUCCESS


@dataclasses.dataclass
class _Run:
    engine: Engine
    steps: int = 0

    def tokens_of(self, request: Request) -> Iterator[int]:
        """The later requests run in the same steps, and are shown in their turn."""
        for index in itertools.count():
            while index == len(request.generated):
                if request.finished:
                    return
                self.engine.step()
                self.steps += 1
            yield request.generated[index]
