"""What the kernels are built on: JIT compilation, SIMD vectors, a matrix product and threads."""
