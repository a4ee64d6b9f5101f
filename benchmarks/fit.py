"""One prompt's J by `lensport fit`'s method, against plain autograd on the prompt replicated 8 times."""

import argparse
import time

import torch
import transformers

from benchmarks.workload import TEXT, hardware, print_table
from lensport.backend import heap
from lensport_exporter.fit.batching import batching_that_fits
from lensport_exporter.fit.jacobian import PromptJacobian
from lensport_exporter.model.loaded import load_pinned
from lensport_exporter.model.source import pin

LENGTH, SKIP, REPLICAS = 128, 16, 8


class PlainAutograd:
    """Frozen weights, SDPA, and one retained forward pass."""

    def __init__(self, folder, ids):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        self.residuals = []
        for block in next(m for m in model.base_model.children() if isinstance(m, torch.nn.ModuleList)):
            block.register_forward_hook(lambda _block, _args, output: self.residuals.append(output.requires_grad_()))
        model.base_model(torch.tensor([ids] * REPLICAS), use_cache=False)

    def rows(self, first):
        *sources, target = self.residuals
        cotangent = torch.zeros_like(target)
        cotangent[range(REPLICAS), SKIP:-1, range(first, first + REPLICAS)] = 1
        gradients = torch.autograd.grad(target, sources, cotangent, retain_graph=True)
        return torch.stack([gradient[:, SKIP:-1].mean(1) for gradient in gradients])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    loaded = load_pinned(pin(parser.parse_args().model, None), add_bos=False)
    structure, positions = loaded.structure, LENGTH - 1 - SKIP
    ids, batching = (loaded.text.prompter.prompt_ids(TEXT) * 2)[:LENGTH], batching_that_fits(structure, positions, 1)

    # A fit sets this for its process, and here the baseline gains from it too.
    heap.keep_freed_memory()
    baseline, parts, theirs_took = PlainAutograd(loaded.source.folder, ids), [], 0

    def keep_pace(rows):
        """The two take turns, so that a machine's changing speed falls on both alike."""
        nonlocal theirs_took
        while len(parts) * REPLICAS < rows:
            began = time.perf_counter()
            parts.append(baseline.rows(len(parts) * REPLICAS))
            theirs_took += time.perf_counter() - began

    start, sweeps = time.perf_counter(), []
    jacobian = PromptJacobian(structure, ids, blocks=range(structure.depth), skip=SKIP, batch=batching.batch)
    for first in range(0, structure.width, batching.sweep):
        count = min(batching.sweep, structure.width - first)
        sweep = jacobian.start(first, count)
        for share in jacobian.advance(sweep):
            keep_pace(first + share * count)
        sweeps.append(sweep.sums[0])
    ours_took, ours, plain = time.perf_counter() - start - theirs_took, torch.cat(sweeps, 1), torch.cat(parts, 1)

    difference = ((ours - plain).norm(dim=(1, 2)) / plain.norm(dim=(1, 2))).max()
    print(f"{hardware()}; {loaded.source.name}, {LENGTH} tokens, {batching}\n")
    print_table(
        ["Plain autograd (s)", "lensport (s)", "Speed-up", "Largest relative difference in J"],
        [[f"{theirs_took:.0f}", f"{ours_took:.0f}", f"{theirs_took / ours_took:.2f}x", f"{difference:.0e}"]],
    )


if __name__ == "__main__":
    main()
