"""Open a bundle from a folder or from the Hub, check its files' hashes, and map its tensors."""
