"""Which steps of any loop are tracked, and how much of the run each stands for."""
