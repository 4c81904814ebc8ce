"""One block, which holds whole keys. It has room for two tiles: one loads while the other is in use."""

from jax.experimental import pallas as pl

from jax_attn._src.kernels.mla_sm100.mainloop import (
    KEYS,
    LINE_CHANNELS,
    PRODUCT_COLUMNS,
    ROWS,
    SCRATCH_BYTES,
    Mainloop,
    Q,
)
from jax_attn._src.kernels.ops import tensor_memory
from jax_attn._src.kernels.ops.ptx import Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.ops.tensor_memory import InShared, TmemAddress
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.kernels.prefill_sm100.config import Rings
from jax_attn._src.kernels.prefill_sm100.softmax import WORD
from jax_attn._src.kernels.prefill_sm100.thread import Work

_SCORES = tensor_memory.COLUMNS - WORD
_Q_CHANNELS = 2 * (_SCORES - Q)  # The rest stay in shared memory.


class Alone(Mainloop):
    @staticmethod
    def shared_memory(head_dim: int) -> tuple[Rings, int]:
        return ((TileLayout(KEYS, 2 * head_dim), 2),), SCRATCH_BYTES

    @property
    def scratch(self) -> SmemAddress:
        return self.thread.own_bytes

    def prepare_q(self, tmem: TmemAddress) -> None:
        self.move_q(tmem, _Q_CHANNELS // LINE_CHANNELS, lambda i: i)

    def multiply(self, tmem: TmemAddress, work: Work, done: Index) -> None:
        thread, (ring,), qk = self.thread, self.thread.rings, self.thread.product(ROWS, KEYS, work)

        @pl.loop(done, done + work.tiles.count)
        def _(turn: Index) -> None:
            k, rest = ring.operand(turn, transposed=False), range(_Q_CHANNELS, thread.call.cache.head_dim)
            qk.start(tmem + _SCORES, tmem + Q, k, range(_Q_CHANNELS), False)
            qk.start(tmem + _SCORES, InShared(thread.config.q, thread.smem), k, rest, True)
            thread.commit(self.scored, turn)
            self.add_values(tmem, turn, done)

    def products(self, tmem: TmemAddress, turn: Index) -> list[Real]:
        return tensor_memory.load(tmem + _SCORES, WORD)

    def wait_for_values(self, turn: Index, done: Index) -> None:
        """This turn's scores came after them."""

    def first_channel(self, product: Index) -> Index:
        return (2 * product + self.half) * PRODUCT_COLUMNS
