"""The forms in which a result's arrays reach a reader."""
