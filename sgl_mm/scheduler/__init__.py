"""The scheduler process: which tokens and items each step computes. It holds no tensors."""
