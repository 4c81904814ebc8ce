"""The tile scheduler: lengths to work tiles (`tiles`), and work tiles to blocks (`stream_k`, `hybrid`)."""
