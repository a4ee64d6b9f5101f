"""Readouts turn residuals and projections into top tokens, pinned ranks and log-probabilities."""
