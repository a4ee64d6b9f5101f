"""A bundle's descriptive files: its manifest and its model card."""
