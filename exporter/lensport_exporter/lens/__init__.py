"""Lenses: fitted here, or read from other people's files."""
