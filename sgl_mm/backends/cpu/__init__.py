"""The CPU backends: native kernels, and oneDNN through torch."""
