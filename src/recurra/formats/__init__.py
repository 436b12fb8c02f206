"""Other libraries' weight layouts. Each module reads to, and writes from, PyTorch's names."""
