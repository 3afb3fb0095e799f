"""Finding the memory that builds up from step to step."""
