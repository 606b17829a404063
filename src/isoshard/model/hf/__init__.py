"""Hugging Face folders: reading their configs, weights and tokenizers, and writing them again."""
