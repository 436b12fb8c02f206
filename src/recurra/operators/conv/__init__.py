"""The convolution operator."""
