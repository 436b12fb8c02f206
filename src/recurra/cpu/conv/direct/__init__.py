"""Direct convolution: each output is a sum over its taps."""
