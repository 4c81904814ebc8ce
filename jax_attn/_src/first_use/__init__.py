"""A kernel's first use on a card checks it against XLA on a small call, before it gives a result."""
