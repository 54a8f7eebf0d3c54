"""Compilers, drivers and the kernel cache. Nothing here knows of attention."""
