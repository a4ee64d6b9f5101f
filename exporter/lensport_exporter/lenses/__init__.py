"""Lenses as they are stored: our folders, and other people's files."""
