"""Plans and kernels for the CPU."""
