"""The one transformer, and its families as Hugging Face stores them."""
