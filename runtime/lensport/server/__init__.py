"""The HTTP side: a Falcon app, and waitress to run it."""
