from tests.parity.quick_compiles import quick_compiles  # noqa: F401
