"""The layer between the engine and its callers: it checks requests, and returns their results as arrays."""
