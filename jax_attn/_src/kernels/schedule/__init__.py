"""Which block attends which queries to which keys. The integer arithmetic is in `scheduler/`."""
