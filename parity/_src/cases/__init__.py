"""The built-in cases: seeded inputs, grouped into suites."""
