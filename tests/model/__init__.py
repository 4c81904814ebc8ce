"""Modelled times of calls of real size on an H100, from the emulator's counts. See docs/cost-model.md."""
