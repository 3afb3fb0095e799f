"""A graph's time and memory on one GPU."""
