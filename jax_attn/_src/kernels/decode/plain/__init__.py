"""Decode's plain variant, on TMA and `wgmma`: what the interpreter runs, and `qualify` times beside it."""
