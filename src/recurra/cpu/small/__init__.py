"""Kernels for what lies between layers: elementwise work, reductions and resampling."""
