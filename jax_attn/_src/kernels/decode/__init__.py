"""The decode kernel, for one query a sequence or a few. Start at `kernel.py`."""
