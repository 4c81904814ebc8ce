"""One folder for each generation of GPUs. `base` says what it must provide, and `select` lists them."""
