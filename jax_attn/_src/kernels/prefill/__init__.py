"""The prefill kernel, for any mix of query lengths. Start at `kernel.py`."""
