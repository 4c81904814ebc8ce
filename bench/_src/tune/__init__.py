"""`attn-bench tune`: searches for a card's tuning, and writes what it measured into the user's table."""
