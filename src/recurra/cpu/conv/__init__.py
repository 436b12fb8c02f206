"""Convolution: its algorithms, and what they share."""
