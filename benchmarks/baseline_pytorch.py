"""The PyTorch contenders, as a worker: a JSON request on each line of stdin, and its seconds on stdout.

Its arguments are a bundle and a device, and then a model's folder and a dtype if it is not the bundle's Hub model.
"""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

TOP_K = 8


class Contenders:
    def __init__(self, bundle, device, folder=None, dtype="float32"):
        info = json.loads(Path(bundle, "lens-manifest.json").read_text())["model"]
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder or info["repo_id"], revision=info["revision"], dtype=dtype, attn_implementation="sdpa"
        ).to(device)
        self.body, self.head = self.model.base_model, self.model.get_output_embeddings()
        self.norm = next(module for name, module in self.body.named_children() if "norm" in name or name == "ln_f")
        stored = load_file(Path(bundle, "transports.safetensors"), device=device)
        transports = [stored[name] for name in sorted(stored) if name.startswith("transport")]
        self.transports = torch.stack(transports[:-1]).to(self.model.dtype)
        self.residuals = []
        for block in next(module for module in self.body.children() if isinstance(module, torch.nn.ModuleList)):
            block.register_forward_hook(lambda _block, _args, output: self.residuals.append(output[0]))

    def read(self, rows, pins):
        """The top tokens, and with `pins` also the normalizers and the pins' ranks."""
        logits = self.head(self.norm(rows))
        top = logits.topk(TOP_K)
        top.values.cpu()
        if pins:
            logits.logsumexp(-1).cpu()
            for pin in pins:
                (logits > logits[..., pin, None]).sum(-1, dtype=torch.int32).cpu()
        return top.indices

    def tuned(self, ids, new_tokens, pins):
        """A KV cache, and all of a call's rows in one unembedding, the last site once."""
        cache, generated = None, []
        for _ in range(new_tokens + 1):
            self.residuals.clear()
            cache = self.body(ids, cache=cache, use_cache=True).cache
            residuals = torch.stack(self.residuals)
            ids = self.read(torch.cat([residuals[:-1] @ self.transports.mT, residuals]), pins)[-1, -1:, :1]
            generated.append(int(ids))
        return generated[:-1]

    def plain(self, ids, new_tokens, pins):
        """Generate, then one full pass, and an unembedding for each layer and lens."""
        length = ids.shape[1]
        if new_tokens:
            ids = self.model.generate(ids, max_new_tokens=new_tokens, do_sample=False)
        self.residuals.clear()
        self.model(ids)
        for index, residual in enumerate(self.residuals):
            transported = [residual @ self.transports[index].T] if index < len(self.transports) else []
            for rows in (*transported, residual):
                self.read(rows, pins)
        return ids[0, length:].tolist()

    def card(self):
        """Its name, and the bytes a second at which it sums a gigabyte."""
        device, times = self.model.device, []
        values = torch.ones(2**28, device=device)
        for _ in range(10):
            start = time.perf_counter()
            float(sum(values.sum() for _ in range(4)))
            times.append((time.perf_counter() - start) / 4)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        return {"name": name, "bandwidth": values.nbytes / min(times)}

    def answer(self, method, ids=(), new_tokens=0, pins=()):
        if method == "card":
            return self.card()
        start = time.perf_counter()
        tokens = getattr(self, method)(torch.tensor([ids], device=self.model.device), new_tokens, pins)
        return {"seconds": time.perf_counter() - start, "generated": tokens}


if __name__ == "__main__":
    contenders = Contenders(*sys.argv[1:])
    print("ready", flush=True)
    with torch.inference_mode():
        for line in sys.stdin:
            print(json.dumps(contenders.answer(**json.loads(line))), flush=True)
