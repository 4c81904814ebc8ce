"""What Hopper's prefill and decode's plain variant share. It is written for a whole warpgroup."""
