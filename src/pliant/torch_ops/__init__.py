"""Where pliant meets PyTorch's autograd."""
