"""N-gram language models (LMs): training, scoring and ARPA files. They know nothing of audio."""
