"""The decoders that turn a file's bytes into samples, and the checks that find damage."""
