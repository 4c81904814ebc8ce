"""`parity.record`: numbers the calls that the hooks capture, and writes a file for each."""

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from jax_attn._tools import BadInput
from parity._src import calls
from parity._src.calls import Arguments
from parity._src.dumps import conventions, files
from parity._src.recording import jax_hooks, torch_hooks, transformers_hook


@contextlib.contextmanager
def record(directory: str | os.PathLike[str], *, layers: int | None = None) -> Iterator[None]:
    """Saves each attention call made in the `with` block, for `attn-parity check` and `diff`.

    It captures `jax_attn` and `jax.nn.dot_product_attention`, under `jit` too, torch's SDPA, transformers'
    eager attention, and flash-attn if that is already imported. A call that cannot be saved gives a warning,
    and runs as usual.

    Args:
        directory: Made if need be. It must hold no earlier recording.
        layers: The attention calls in one step. By default a step ends when the lengths change, or when a
            `layer` argument comes round again.
    """
    if layers is not None and layers < 1:
        raise ValueError(f"layers is {layers}; it must be at least 1")
    folder = Path(directory).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.safetensors")):
        raise FileExistsError(f"{folder} already holds a recording; remove it or name another folder")
    recorder = _Recorder(folder, layers)
    with contextlib.ExitStack() as stack:
        for hooks in (jax_hooks, torch_hooks, transformers_hook):
            stack.enter_context(hooks.installed(recorder.save))
        yield
    if recorder.count == 0:
        warnings.warn("parity.record saw no attention call", stacklevel=3)


@dataclasses.dataclass
class _Recorder:
    folder: Path
    layers: int | None
    count: int = 0
    step: int = 0
    seen: list[int] = dataclasses.field(default_factory=list)  # The layers of this step.
    lengths: object = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)  # JAX calls from its threads.

    def save(self, named: Arguments) -> None:
        with self.lock:
            number, self.count = self.count, self.count + 1
            try:
                dump = conventions.readings(named)[-1]  # `out` is in q's order.
            except BadInput as error:
                warnings.warn(f"parity.record did not save call {number}: {error}", stacklevel=1)
                return
            if not len(dump.call.q):  # There is nothing in it to judge.
                return
            for name in (name for name, value in dump.unknown.items() if hasattr(value, "shape")):
                warnings.warn(f"parity.record saved a call without its unknown array {name}", stacklevel=1)
            lengths = dump.call.kv_lens.tolist(), calls.cu_q_lens(dump.call).tolist()
            step, layer = self._place(number, dump.layer, lengths)
            dump = dataclasses.replace(dump, call=calls.compacted(dump.call), step=step, layer=layer)
            files.write(self.folder / f"{number:06}-step{step}-layer{layer}.safetensors", dump)

    def _place(self, number: int, layer: int | None, lengths: object) -> tuple[int, int]:
        if self.layers:
            return divmod(number, self.layers)
        if self.seen and (lengths != self.lengths if layer is None else layer in self.seen):
            self.step, self.seen = self.step + 1, []
        self.lengths = lengths
        self.seen.append(len(self.seen) if layer is None else layer)
        return self.step, self.seen[-1]
