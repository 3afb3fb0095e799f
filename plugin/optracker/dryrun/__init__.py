"""Running a job on tensors without memory, as if on GPUs, and without changing any file."""
