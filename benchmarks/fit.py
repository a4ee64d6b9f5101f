"""One prompt's J by `lensport fit`'s method, against plain autograd on the prompt replicated 8 times."""

import argparse
import time

import torch
import transformers

from benchmarks.workload import TEXT, hardware, print_table
from lensport_exporter.lens.batch import batch_that_fits
from lensport_exporter.lens.jacobian import PromptJacobian
from lensport_exporter.model.source import pin
from lensport_exporter.model.subject import load_subject

LENGTH, SKIP, REPLICAS = 128, 16, 8


class PlainAutograd:
    """Frozen weights, SDPA, and one retained forward pass."""

    def __init__(self, folder, ids):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        self.residuals = []
        for block in next(m for m in model.base_model.children() if isinstance(m, torch.nn.ModuleList)):
            block.register_forward_hook(lambda _block, _args, output: self.residuals.append(output.requires_grad_()))
        model.base_model(torch.tensor([ids] * REPLICAS), use_cache=False)

    def rows(self, first, count):
        *sources, target = self.residuals
        parts = []
        for start in range(first, first + count, REPLICAS):
            cotangent = torch.zeros_like(target)
            cotangent[range(REPLICAS), SKIP:-1, range(start, start + REPLICAS)] = 1
            gradients = torch.autograd.grad(target, sources, cotangent, retain_graph=True)
            parts.append(torch.stack([gradient[:, SKIP:-1].mean(1) for gradient in gradients]))
        return torch.cat(parts, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    subject = load_subject(pin(parser.parse_args().model, None), add_bos=False)
    anatomy, positions = subject.anatomy, LENGTH - 1 - SKIP
    ids, batch = (subject.text.prompter.prompt_ids(TEXT) * 2)[:LENGTH], batch_that_fits(anatomy, 0, positions)
    makers = {
        "Plain autograd": lambda: PlainAutograd(subject.source.folder, ids),
        "lensport": lambda: PromptJacobian(anatomy, ids, blocks=range(anatomy.depth), skip=SKIP, batch=batch),
    }
    seconds, contenders, parts = dict.fromkeys(makers, 0.0), {}, {name: [] for name in makers}
    # Batch by batch in turn, so that a machine's changing speed falls on all alike.
    for first in range(0, anatomy.width, batch):
        for name, make in makers.items():
            start = time.perf_counter()
            contenders[name] = contenders.get(name) or make()
            parts[name].append(contenders[name].rows(first, batch))
            seconds[name] += time.perf_counter() - start
    plain, rows = torch.cat(parts["Plain autograd"], 1), []
    for name, taken in seconds.items():
        difference = ((torch.cat(parts[name], 1) - plain).norm(dim=(1, 2)) / plain.norm(dim=(1, 2))).max()
        rows.append([name, f"{taken:.0f}", f"{seconds['Plain autograd'] / taken:.2f}x", f"{difference:.0e}"])
    print(f"{hardware()}; {subject.source.name}, {LENGTH} tokens, batch {batch}\n")
    print_table(["", "Seconds", "Speed-up", "Largest relative difference in J"], rows)


if __name__ == "__main__":
    main()
