"""What XLA and the kernels share: the pool, the metadata, the mask, the scores and the softmax."""
