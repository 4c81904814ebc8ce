"""Paged attention in plain JAX, for any device, dtype and size."""
