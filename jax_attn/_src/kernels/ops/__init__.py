"""Instructions, buffers and barriers, with no attention in them. `warpgroup` is for 128 threads at once.

The rest is written for one thread, as CUDA is. Mosaic GPU keeps a scalar in each thread's registers. So once
a scalar depends on the thread's index, JAX's scalar arithmetic is per-thread code, and a list of scalars is a
thread's share of a matrix.
"""
