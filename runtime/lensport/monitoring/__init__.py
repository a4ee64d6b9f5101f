"""Concept monitors: score a concept file on every token that a server reads or writes, and raise alerts."""
