"""Random seeds derived from names, so that no generator's state has to be saved."""

import hashlib

import numpy as np


def derive_seed(*parts: object) -> int:
    """Hash `parts` into a 63-bit seed that is the same in every process and on every machine."""
    key = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 1


def derive_rng(*parts: object) -> np.random.Generator:
    """Return a NumPy random generator seeded by `derive_seed(*parts)`."""
    return np.random.default_rng(derive_seed(*parts))
