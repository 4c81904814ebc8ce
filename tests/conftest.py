import gc
import os

# Torch's threads spin as they wait, which makes small operations 20 times slower on busy cores.
# Set in the environment, this reaches the commands that tests start too.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map


def pytest_collection_finish():
    """JAX's leak checker collects after every trace, and would walk all of torch and transformers."""
    gc.freeze()
