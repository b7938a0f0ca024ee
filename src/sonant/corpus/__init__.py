"""Reading speech corpora of any format into utterances, and splitting and batching them."""
