"""The steps of attention that the kernels share, each once."""
