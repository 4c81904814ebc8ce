"""Launches a kernel that does not come through Mosaic GPU."""

import numpy as np

from jax_attn._tools import CARDS
from tests.emulator import launch
from tests.emulator.launch import Buffer


def operand(name, array, writable=False):
    data = np.array(array, order="C").reshape(-1).view(np.uint8)
    return Buffer(name, data, writable, np.zeros_like(data) if writable else None)


def result(name, size, itemsize):
    """Starts undefined. As in a session, only an array of a wide type may be given undefined values."""
    data = np.full(size * itemsize, 0xFF, np.uint8)
    return Buffer(name, data, True, data.copy(), takes_undefined=itemsize >= 4)


def run(name, ptx, request, buffers, gpu, edit=None, **settings):
    sms = CARDS[gpu].num_sms
    settings = {"sms": sms, "resident_blocks": sms} | settings
    return launch.run(name, edit(ptx) if edit else ptx, request, buffers, **settings)
