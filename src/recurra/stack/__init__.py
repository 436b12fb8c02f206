"""The walk over layers, directions and joins, and the engine that runs it on arrays."""
