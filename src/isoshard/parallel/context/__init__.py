"""Context parallelism splits documents' tokens, by ring attention and by Ulysses."""
