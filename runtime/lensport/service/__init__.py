"""A bundle that is ready to answer: requests are checked here, and results leave as arrays."""
