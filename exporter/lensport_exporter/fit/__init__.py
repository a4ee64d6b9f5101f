"""Fit a Jacobian lens: average the Jacobian over prompts, saving as it goes."""
