"""What to compute, and its validation."""
