"""Tools to inspect attention: `explain` and `plot`."""
