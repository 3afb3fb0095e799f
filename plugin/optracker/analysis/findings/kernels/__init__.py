"""Findings about the kernels that a step runs."""
