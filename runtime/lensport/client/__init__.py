"""The Python interface. It has one way to ask, whether a bundle in this process answers or a server does."""
