"""Winograd's method: convolution as products of transformed tiles."""
