"""N-gram language models. They see words, and know nothing of speech."""
