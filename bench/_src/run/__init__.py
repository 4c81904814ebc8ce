"""`attn-bench run`: measures a suite within a budget."""
