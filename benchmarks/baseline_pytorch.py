"""The PyTorch contenders, as a worker: a JSON request on each line of stdin, and its seconds on stdout."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

TOP_K = 8


class Contenders:
    def __init__(self, bundle, device):
        info = json.loads((bundle / "lens-manifest.json").read_text())["model"]
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            info["repo_id"], revision=info["revision"], dtype=torch.float32, attn_implementation="sdpa"
        ).to(device)
        self.body, self.head = self.model.base_model, self.model.get_output_embeddings()
        self.norm = next(module for name, module in self.body.named_children() if "norm" in name or name == "ln_f")
        stored = load_file(bundle / "transports.safetensors", device=device)
        self.transports = torch.stack([stored[name] for name in sorted(stored) if name.startswith("transport")][:-1])
        self.residuals = []
        for block in next(module for module in self.body.children() if isinstance(module, torch.nn.ModuleList)):
            block.register_forward_hook(lambda _block, _args, output: self.residuals.append(output[0]))

    def tuned(self, ids, new_tokens):
        """A KV cache, and all of a call's rows in one unembedding, the last site once."""
        cache, generated = None, []
        for _ in range(new_tokens + 1):
            self.residuals.clear()
            cache = self.body(ids, cache=cache, use_cache=True).cache
            residuals = torch.stack(self.residuals)
            rows = torch.cat([residuals[:-1] @ self.transports.mT, residuals])
            top = self.head(self.norm(rows)).topk(TOP_K)
            top.values.cpu()
            ids = top.indices[-1, -1:, :1]
            generated.append(int(ids))
        return generated[:-1]

    def plain(self, ids, new_tokens):
        """Generate, then one full pass, and an unembedding for each layer and lens."""
        length = ids.shape[1]
        if new_tokens:
            ids = self.model.generate(ids, max_new_tokens=new_tokens, do_sample=False)
        self.residuals.clear()
        self.model(ids)
        for index, residual in enumerate(self.residuals):
            transported = [residual @ self.transports[index].T] if index < len(self.transports) else []
            for rows in (*transported, residual):
                self.head(self.norm(rows)).topk(TOP_K).values.cpu()
        return ids[0, length:].tolist()


if __name__ == "__main__":
    contenders = Contenders(Path(sys.argv[1]), sys.argv[2])
    print("ready", flush=True)
    with torch.inference_mode():
        for line in sys.stdin:
            request = json.loads(line)
            start = time.perf_counter()
            prompt = torch.tensor([request["ids"]], device=sys.argv[2])
            tokens = getattr(contenders, request["method"])(prompt, request["new_tokens"])
            print(json.dumps({"seconds": time.perf_counter() - start, "generated": tokens}), flush=True)
