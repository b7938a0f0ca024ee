"""The command-line interface.

Each command parses its arguments, calls the library and prints the result. Commands import the
library lazily, so that `--help` loads neither NumPy nor PyTorch.
"""
