"""A Hugging Face model: pinned, loaded, and taken apart by running it."""
