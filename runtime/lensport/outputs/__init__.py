"""Turn the engine's arrays into what a reader gets: NDJSON, typed messages, safetensors, Arrow or SVG."""
