"""Split a model's answer into its reasoning, its text and its tool calls, while it is still being written."""
