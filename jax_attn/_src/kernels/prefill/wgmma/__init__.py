"""Hopper's prefill kernel, on TMA and `wgmma`. Start at `kernel.py`."""
