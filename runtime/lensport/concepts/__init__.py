"""Turn concepts (words, phrases, passages and vectors) into directions, whose scores are relative to ordinary text.

Each term of a concept has a direction u at each site, which `terms.py` computes. A residual h then scores
`u . (h - mean)`, divided by the standard deviation of that product on ordinary text. `background.py` measures both.
"""
