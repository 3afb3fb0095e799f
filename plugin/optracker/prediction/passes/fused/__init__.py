"""Hand-fused kernels, such as Liger's, in place of the operators that they replace."""
