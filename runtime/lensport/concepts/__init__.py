"""Concepts: words, phrases, passages and vectors as directions, scored against ordinary text."""
