"""Run many requests together on one backend, with continuous batching and a prefix cache.

`engine.py` has the loop. In each step `scheduler.py` chooses the work, `runner.py` computes it, and `job.py` carries
the results to their readers.
"""
