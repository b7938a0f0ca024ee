"""What the kernels are built on: compilation, SIMD vectors and threads."""
