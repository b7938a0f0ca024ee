"""The network: a frontend, an encoder and named heads, and the files that store it."""
