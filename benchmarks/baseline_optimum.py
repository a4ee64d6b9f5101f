"""optimum's stock ONNX export, as a worker like `baseline_pytorch.py`. It runs in an environment of its own."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def load(bundle, device):
    """The export is kept beside this environment, so only a first run pays for it."""
    from optimum.onnxruntime import ORTModelForCausalLM

    info = json.loads((bundle / "lens-manifest.json").read_text())["model"]
    folder = Path(sys.prefix, "exports", info["revision"])
    if not folder.exists():
        ORTModelForCausalLM.from_pretrained(info["repo_id"], revision=info["revision"], export=True).save_pretrained(
            folder
        )
    return ORTModelForCausalLM.from_pretrained(folder, provider=f"{device.upper()}ExecutionProvider")


def answer(model, request):
    import torch

    ids = torch.tensor([request["ids"]], device=model.device)
    start = time.perf_counter()
    if request["method"] == "logits":
        logits = model(ids, attention_mask=torch.ones_like(ids)).logits[0].cpu()
        return {"logits": logits.gather(1, torch.tensor(request["at"])).tolist(), "spread": logits.std(1).tolist()}
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=request["new_tokens"], do_sample=False
    )
    return {"seconds": time.perf_counter() - start, "generated": output[0, ids.shape[1] :].tolist()}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        exported = load(Path(sys.argv[1]), sys.argv[2])
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(answer(exported, json.loads(line))), flush=True)
