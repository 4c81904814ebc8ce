"""Checks and times backends on one case, by one clock. All of it runs in a child process."""
