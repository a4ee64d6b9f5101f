"""The prompts that a lens is fitted on: read from a file, or sampled from the model."""
