"""Read files of prompts and chats, and run a model over them.

`formats` chooses a file's reader, which gives `Row`s. `records` and `corpus` turn those into the model's inputs. A scan
(`scan`, `reading`, `search`, `scan_folder`) reads every record and saves what it finds, `evaluation` scores a lens, and
`comparison` compares two.
"""
