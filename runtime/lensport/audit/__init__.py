"""Audit a labelled dataset: find the words and the probes that tell two labels apart, and report on them.

`pipeline` has the stages in order. `workspace` stands apart from them, and helps to choose the sites to read.
"""
