"""A small labelled dataset for audits of the tiny models."""

import json

import numpy as np


def labelled_chats(count=48, marker="zqx zqx"):
    """Pairs of chats, of which the first is flagged and has the marker in its answer."""
    random, records = np.random.default_rng(0), []

    def gibberish():
        return " ".join("".join(random.choice(list("abcdefgh"), 3)) for _ in range(2))

    for number in range(count):
        answer = f"{gibberish()} {gibberish() if number % 2 else marker}"
        chat = [{"role": "user", "content": f"Say {gibberish()}"}, {"role": "assistant", "content": answer}]
        records.append({"id": f"chat-{number}", "messages": chat, "flagged": not number % 2, "pair": number // 2})
    return records


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
