"""A model is a frontend, an encoder and named heads."""
