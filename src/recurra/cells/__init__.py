"""A cell's equations as an expression graph: tracing, staging, derivatives and the built-in cells."""
