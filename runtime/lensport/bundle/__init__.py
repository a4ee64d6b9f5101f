"""A bundle on disk or on the Hub: its files, their hashes and their tensors."""
