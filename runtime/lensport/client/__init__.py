"""The Python interface: one way to ask, whether a bundle or a server answers."""
