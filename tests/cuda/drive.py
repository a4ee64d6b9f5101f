"""Serve a bundle on the simulated card, and print as JSON what the card saw.

It runs in the environment that has onnxruntime-gpu: `python drive.py BUNDLE`. The card computes nothing, so the proof
at start-up is left out, and all else is as in a server.
"""

import argparse
import collections
import ctypes
import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from placement import placements

from lensport.bundle.folder import Bundle, read_manifest
from lensport.bundle.held import HeldFiles
from lensport.engine.runner import ModelRunner
from lensport.errors import LensportError
from lensport.server.app import App
from lensport.server.options import read_settings
from lensport.service.startup import VerifiedBackend

CARD = ctypes.CDLL("libcudart.so.13")
LOG = Path(os.environ["CARD_LOG"]).open()  # noqa: SIM115
PINS = {"pinned_token_ids": [3, 4], "logprobs": True}


def events():
    """Those since the last call, each as its words."""
    CARD.card_flush()
    return [line.split() for line in LOG.readlines()]


def summary(found):
    return {
        "counts": collections.Counter(" ".join(words[: 1 + (words[0] == "captured")]) for words in found),
        "faults": sorted({" ".join(words) for words in found if words[0] == "fault"}),
        "bytes_to_host": sum(int(words[1]) for words in found if words[0] == "to_host"),
        "details": sorted({word for words in found for word in words if word.startswith(("mode_", "on_device_"))}),
        "product_widths": sorted({int(words[-1]) for words in found if "product" in words}),
        "captured_top_k": sorted({w[-1] for w in found if w[0] == "captured" and "topk" in w[-1].lower()}),
    }


def start(folder, **options):
    """The bundle's hashes are not checked, since one that was grown to a real model's size has none that match."""
    bundle = Bundle(folder, read_manifest(folder)[0], "sha256:" + "0" * 64, HeldFiles(folder, []))

    def unproved(provider, backend):
        return VerifiedBackend(provider=provider, runner=ModelRunner(backend, bundle), replay_error=0)

    with (
        mock.patch("lensport.server.app.open_bundle", lambda *_, **__: bundle),
        mock.patch("lensport.service.startup._verify", unproved),
        mock.patch("lensport.backend.providers.half_graphs.require_agreement"),
        mock.patch("lensport.backend.providers.half_graphs.CpuProvider"),
    ):
        return App(folder, read_settings(provider="cuda", **options))


def edits_of(service, kind, rounds=1):
    edit = {"kind": kind, "sites": service.bundle.sites, "token_id": 5, "with_token_id": 6, "strength": 1}
    return [edit] * rounds


def any_direction(bundle, _lens, _site, token_id):
    """In place of a token's own, which weights of zeros do not give it."""
    return np.eye(1, bundle.width, token_id)[0]


def run_together(service, requests):
    """Gives the events of each step. The engine takes no step until all the requests are queued."""
    steps, step = [], service.engine.runner.step

    def logged(chunks):
        before = events()
        outcomes = step(chunks)
        steps.extend([before, events()])
        return outcomes

    prepared = [service.prepare(request) for request in requests]
    with mock.patch.object(service.engine.runner, "step", logged):
        with mock.patch.object(service.engine, "_step", lambda: False):
            jobs = [service.submit(each) for each in prepared]
        readers = [job.results(patience=0.01) for job in jobs]
        while readers:
            readers = [reader for reader in readers if next(reader, "ended") != "ended"]
    return steps


def generation_steps(service):
    """The events of each kind of request, and of its last generation step but one."""
    request = {"input_token_ids": [5] * 9, "max_new_tokens": 4}
    sampled = request | {"temperature": 1}
    everything = sampled | PINS | {"filter_non_word_tokens": True}
    kinds = {
        "greedy": [request],
        "sampled": [sampled],
        "everything": [everything],
        "batch": [sampled] * 5,
        "top 16": [request | {"top_k": 16}],
        "steered": [request | {"interventions": edits_of(service, "steer", 3)}],
        "edited": [everything | {"interventions": edits_of(service, "swap")}],
    }
    runs = {name: run_together(service, requests) for name, requests in kinds.items()}
    return [each for steps in runs.values() for each in steps], {name: summary(run[-3]) for name, run in runs.items()}


def heavy_steps(service):
    """Whole contexts in every slot, edited and with pins, and then a seeded mix of sizes that share prefixes."""
    size, dice = service.backend.cache_size, random.Random(0)
    whole = {"input_token_ids": [5] * (service.checker.context - 2), "max_new_tokens": 2, "temperature": 1}
    whole |= {"read_from": -40, "interventions": edits_of(service, "steer", 2)} | PINS
    most = {"read_from": -1, "top_k": 256, "pinned_token_ids": list(range(256))}
    steps = run_together(service, [whole] * (size.slots - 1) + [whole | most])
    for _ in range(3):
        mix = [
            {
                "input_token_ids": [5] * 20 + [dice.randrange(9)] * dice.randrange(min(900, size.context - 30)),
                "max_new_tokens": 2,
                "read_from": -dice.randrange(1, 9),
                "top_k": dice.choice([1, 8, 20, 100]),
                "pinned_token_ids": list(range(dice.choice([0, 1, 3, 20]))),
                "interventions": edits_of(service, dice.choice(["steer", "swap"]), dice.randrange(2)),
            }
            for _ in range(size.slots)
        ]
        steps += run_together(service, mix)
    return steps


def break_the_card(app):
    """Gives the last line of a stream during which the card fails, and then the answer of `/healthz`."""
    from falcon.testing import TestClient

    step = app.service.engine.runner.step

    def breaking(chunks):
        ctypes.c_long.in_dll(CARD, "card_broken").value = chunks[0].sequence.computed > 0
        return step(chunks)

    with mock.patch.object(app.service.engine.runner, "step", breaking):
        stream = TestClient(app).simulate_post("/v1/lens/analyze", json={"input_token_ids": [5, 6]}).text
    health = TestClient(app).simulate_get("/healthz")
    return {"lines": [json.loads(line) for line in stream.splitlines()], "health": [health.status_code, health.text]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--device-id", type=int, default=0)
    parser.add_argument("--max-context", type=int)
    parser.add_argument("--decoder", default="auto")
    parser.add_argument("--then", nargs="*", choices=["heavy", "placement", "break"], default=[])
    options = parser.parse_args()
    try:
        app = start(
            options.bundle, device_id=options.device_id, max_context=options.max_context, decoder=options.decoder
        )
    except LensportError as error:
        print(json.dumps({"refusal": str(error), "held": ctypes.c_long.in_dll(CARD, "card_held").value}))
        return
    service, size = app.service, app.service.backend.cache_size
    found = {"path": service.backend.path, "slots": size.slots, "context": size.context, "start_up": summary(events())}
    found["held"] = ctypes.c_long.in_dll(CARD, "card_held").value
    serving, found["steps"] = generation_steps(service)
    if "heavy" in options.then:
        serving += heavy_steps(service)
    found["serving"] = summary([event for step in serving for event in step])
    found["held_after"] = ctypes.c_long.in_dll(CARD, "card_held").value
    if "placement" in options.then:
        found["graphs"] = placements(service.verified.provider)
    if "break" in options.then:
        found |= break_the_card(app)
    json.dump(found, sys.stdout)
    app.close()


if __name__ == "__main__":
    with mock.patch("lensport.engine.edits.direction", any_direction):
        main()
