"""One module for each command of `attn-parity`. Its helpers are named after it."""
