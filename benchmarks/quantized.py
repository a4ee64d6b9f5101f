"""A bundle against its model exported again with int8 and int4 weights: size, speed and agreement."""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

import lensport
from benchmarks.serving import serving
from benchmarks.workload import generation_step, hardware, ids_of, print_table, prompt_ids

REPEATS, TOKENS = 5, 512


def top_tokens(bundle, ids):
    """`[positions, sites, modes]`"""
    with lensport.open(bundle) as lens:
        return lens.analyze(input_token_ids=ids, max_new_tokens=0, top_k=1).collect().top_ids[..., 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=lambda text: Path(text).resolve())
    parser.add_argument("--text", type=Path, required=True, help="agreement is measured on its first 512 tokens")
    options = parser.parse_args()
    bundles = {"float32": options.bundle} | {kind: Path(f"{options.bundle}-{kind}") for kind in ("int8", "int4")}
    for kind, bundle in bundles.items():
        if not bundle.exists():
            export = [sys.executable, "-m", "lensport", "export", options.bundle / "lens-manifest.json"]
            subprocess.run([*export, "--lens", options.bundle, "--quantize", kind, "--out", bundle], check=True)
    steps = {kind: [] for kind in bundles}
    with ExitStack() as stack:
        servers = {kind: stack.enter_context(serving(bundle)) for kind, bundle in bundles.items()}
        for _ in range(REPEATS):
            for kind, server in servers.items():
                steps[kind].append(generation_step(server, prompt_ids(options.bundle, 4)))
    ids = ids_of(options.bundle, options.text.read_text()[: 20 * TOKENS])[:TOKENS]
    tops, rows = {kind: top_tokens(bundle, ids) for kind, bundle in bundles.items()}, []
    for kind, bundle in bundles.items():
        sizes = [sum(path.stat().st_size for path in bundle.glob(name)) for name in ("decoder*.safetensors", "*.*")]
        same = tops[kind] == tops["float32"]
        shares = [f"{np.mean(part):.1%}" for part in (same[:, -1], same[..., 0], same[..., 1])]
        rows.append([kind, *(f"{size / 1e6:.0f} MB" for size in sizes), f"{1 / median(steps[kind]):.0f}", *shares])
    print_table([hardware(), "Blocks", "Bundle", "Tokens a second", "Next token", "Jacobian lens", "Logit lens"], rows)


if __name__ == "__main__":
    main()
