"""Lowering from a tape to graphs, and the analyses and rewrites of those graphs."""
