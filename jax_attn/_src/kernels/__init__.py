"""The Pallas kernels. `entry` picks `prefill` or `decode`, and `arch` fits them to a generation of GPUs."""
