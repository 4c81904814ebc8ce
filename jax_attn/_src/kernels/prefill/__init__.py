"""The prefill kernels, for any mix of query lengths: `wgmma` is Hopper's, and `mma` serves every card."""
