"""Prefill on `cp.async` and `mma`, which every card has. It is built from `common/`."""
