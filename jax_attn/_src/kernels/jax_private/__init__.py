"""Every use of a private JAX name, and every difference between JAX versions."""
