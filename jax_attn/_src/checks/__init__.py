"""Checks of what a user passes: options, arrays, and metadata that is on the host."""
