"""lensport's build-time half: fit a lens, trace a model, write and validate a bundle.

Its public interface is the command line, recipes, `lensport.export` and `lensport.fit`.
"""
