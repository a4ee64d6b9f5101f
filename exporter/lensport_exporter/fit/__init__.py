"""Fit a lens: average the model's Jacobian over prompts, and save the sums as the work goes on.

`job.py` has the stages of a fit in order. `jacobian.py` has the method, and `accumulate.py` runs it over the corpus.
`meanfield/` has the quick approximation.
"""
