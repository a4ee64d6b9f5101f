"""The half of lensport that needs PyTorch. It fits lenses, traces models, and writes and validates bundles.

Its public interface is the command line, recipes, `lensport.export` and `lensport.fit`.
"""
