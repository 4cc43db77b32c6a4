"""The GPU backend: cuBLAS, our Triton kernels and FlashInfer."""
