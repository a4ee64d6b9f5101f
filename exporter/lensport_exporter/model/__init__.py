"""Pin a Hugging Face model to its files, load it, and find its parts by running it."""
