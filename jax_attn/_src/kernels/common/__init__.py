"""What the prefill and decode kernels share."""
