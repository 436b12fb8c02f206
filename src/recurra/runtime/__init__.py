"""Threads, scratch memory, and running kernels as jobs."""
