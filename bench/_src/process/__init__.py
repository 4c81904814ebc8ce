"""Child processes, so that a hang or a crash costs one job and the parent never opens the GPU."""
