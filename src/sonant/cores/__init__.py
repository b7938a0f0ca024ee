"""Adapting to the CPU cores that other programs leave free.

PyTorch gives each of its threads a fixed share of an operation, and the threads spin while they
wait for each other. That is fastest when each has a core, and many times slower than one thread
when another program takes one. `usage` measures what is free, `governor` decides what to do, and
`openmp` and `affinity` do it. This needs Linux. On other systems nothing is changed.
"""
