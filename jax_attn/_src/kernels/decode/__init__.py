"""The decode kernel, for one query a sequence. Start at `kernel.py`."""
