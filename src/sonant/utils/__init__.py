"""General utilities: files, text encodings, settings, threads, devices and the console."""
