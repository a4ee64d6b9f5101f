"""Decoders turn tokens into residuals. Each keeps the state of its sequences in a cache of its own kind."""
