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
from parity._src.dumps.dump import Dump
from parity._src.recording import jax_hooks, torch_hooks, transformers_hook
from parity._src.recording.torch_calls import Watcher


@contextlib.contextmanager
def record(
    directory: str | os.PathLike[str], *, layers: int | None = None, gradients: bool = False
) -> Iterator[None]:
    """Saves each attention call made in the `with` block, for `attn-parity check` and `diff`.

    It captures `jax_attn` and `jax.nn.dot_product_attention`, under `jit` too, torch's SDPA, transformers'
    eager attention, and flash-attn if that is already imported. A call that cannot be saved gives a warning,
    and runs as usual.

    Args:
        directory: Made if need be. It must hold no earlier recording.
        layers: The attention calls in one step. By default a step ends when the lengths change, when a
            `layer` argument comes round again, or after its first layer's backward.
        gradients: Also save each call's backward, if it runs in the block. JAX's forward mode, such as
            `jax.jvp`, then raises at an attention call.
    """
    if layers is not None and layers < 1:
        raise ValueError(f"layers is {layers}; it must be at least 1")
    folder = Path(directory).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.safetensors")):
        raise FileExistsError(f"{folder} already holds a recording; remove it or name another folder")
    recorder = _Recorder(folder, layers, gradients)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, recorder, "open", False)  # torch may run a backward after the block.
        stack.enter_context(jax_hooks.installed(recorder.save, gradients))
        for hooks in (torch_hooks, transformers_hook):
            stack.enter_context(hooks.installed(Watcher(recorder.save, gradients)))
        yield
    if recorder.count == 0:
        warnings.warn("parity.record saw no attention call", stacklevel=3)


@dataclasses.dataclass
class _Recorder:
    folder: Path
    layers: int | None
    gradients: bool
    open: bool = True
    count: int = 0  # Of the files, with those that could not be saved.
    forwards: int = 0  # Likewise, without those that `jax.checkpoint` repeats.
    step: int = 0
    seen: list[int] = dataclasses.field(default_factory=list)  # The layers of this step.
    lengths: object = None
    # The step and layer of each call that awaits its backward, by a hash of its q and lengths.
    places: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)  # JAX calls from its threads.

    def save(self, named: Arguments) -> None:
        with self.lock:
            if not self.open:
                return
            number, self.count, backward = self.count, self.count + 1, "d_out" in named
            self.forwards += not backward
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
            if self.gradients:
                step, layer = self._place_in_training(dump, lengths, backward)
            else:
                step, layer = self._place(dump.layer, lengths)
            gradients = dump.gradients and calls.rearranged(dump.gradients, dump.call, calls.compacted)
            call = calls.compacted(dump.call)
            dump = dataclasses.replace(dump, call=call, step=step, layer=layer, gradients=gradients)
            name = f"{number:06}-step{step}-layer{layer}{'-backward' * backward}.safetensors"
            files.write(self.folder / name, dump)

    def _place_in_training(self, dump: Dump, lengths: object, backward: bool) -> tuple[int, int]:
        """A backward, and a forward that is repeated for it, have the place of the first forward."""
        key = hash((dump.call.q.float().numpy().tobytes(), repr(lengths), dump.layer))
        if key in self.places:
            self.forwards -= not backward
        else:
            self.places[key] = self._place(dump.layer, lengths)
        if backward and self.seen and self.places[key] == (self.step, self.seen[0]):
            self.step, self.seen = self.step + 1, []
        return self.places.pop(key) if backward else self.places[key]

    def _place(self, layer: int | None, lengths: object) -> tuple[int, int]:
        if self.layers:
            return divmod(max(0, self.forwards - 1), self.layers)
        if self.seen and (lengths != self.lengths if layer is None else layer in self.seen):
            self.step, self.seen = self.step + 1, []
        self.lengths = lengths
        self.seen.append(len(self.seen) if layer is None else layer)
        return self.step, self.seen[-1]
