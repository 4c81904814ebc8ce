"""What decode and the `mma` prefill share. It is written for one thread, as CUDA is, and runs on every card.

Mosaic GPU keeps a scalar in a register of each thread. So once a scalar depends on the thread's index, JAX's
scalar arithmetic is per-thread code, and a list of scalars is a thread's share of a matrix.
"""
