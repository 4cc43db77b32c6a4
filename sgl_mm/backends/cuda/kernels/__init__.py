"""Triton kernels. Their tensors are on the device, and dense in the last dimension."""
