"""Operators: each checks a signature, and emits its kernels into a recording."""
