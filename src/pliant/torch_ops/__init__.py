"""Where pliant meets PyTorch: its operators, autograd, function transforms and Dynamo."""
