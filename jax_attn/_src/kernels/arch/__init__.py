"""One folder for each generation of GPUs. `generation` says what it must provide, and `select` lists them."""
