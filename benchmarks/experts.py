"""What a token pays for 64 experts of which 4 are active, against a dense model with the same active parameters."""

from contextlib import ExitStack
from statistics import median

from benchmarks.serving import serving
from benchmarks.shapes import bundle_of
from benchmarks.workload import generation_step, hardware, print_table, prompt_ids, timed_request

REPEATS = 5


def main():
    bundles = {shape: bundle_of(shape, "bfloat16") for shape in ("dense", "experts")}
    steps, prompts = ({shape: [] for shape in bundles} for _ in range(2))
    with ExitStack() as stack:
        servers = {shape: stack.enter_context(serving(bundle)) for shape, bundle in bundles.items()}
        for _ in range(REPEATS):
            for shape, server in servers.items():
                ids = prompt_ids(bundles[shape], 256)
                steps[shape].append(generation_step(server, ids[:8]))
                prompts[shape].append(timed_request(server, input_token_ids=ids, max_new_tokens=1, sites=[]).seconds)
    rows = []
    for name, times in (("A generation step", steps), ("A prompt of 256 tokens", prompts)):
        dense, experts = (median(times[shape]) for shape in bundles)
        rows.append([name, f"{1000 * dense:.1f} ms", f"{1000 * experts:.1f} ms", f"{experts / dense:.2f}"])
    print_table([hardware(), "Dense", "Experts", "Ratio"], rows)


if __name__ == "__main__":
    main()
