"""Matrix products: the tile, packed panels, and the routine that runs one over the other."""
