"""For tests of the tools and the models, whose time goes to compiling programs that run once."""

import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    usual = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", usual)
