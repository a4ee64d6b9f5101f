"""OpenAI's chat and text completions, answered by the engine. Nothing in here knows HTTP.

`requests` checks a body and makes a `Plan`. `generation` runs the plan's choices, and yields each one's progress as
`Delta`s. `responses` writes those either as a stream's chunks or as one whole answer, so the two can't differ.
"""
