"""Convert the transcripts that other tools write to the one plain form of chat that templates read.

Scans, corpora, `--transcript`, the routes and the viewer all read chats through this package.
"""
