"""The passes. Each file has one thing that changes the kernels of a step."""
