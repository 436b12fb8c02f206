"""Python to machine code: typed values, control flow, vector maths, targets and the cache."""
