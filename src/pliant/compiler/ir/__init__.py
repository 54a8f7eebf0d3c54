"""The expression graph: its nodes, its operations, and their evaluation with PyTorch."""
