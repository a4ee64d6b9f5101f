"""Read and write stored lenses: lensport's own folders, and the files of other tools.

A lens is found by `published.py`, read by `formats.py` into a `StoredLens`, and checked against the model by
`adopt.py`. The result is a `JacobianLens`, the same type that a fit gives.
"""
