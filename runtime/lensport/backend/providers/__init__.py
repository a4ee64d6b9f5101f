"""One module for each execution provider, which owns its memory, sessions, step sizes and choice of graphs."""
