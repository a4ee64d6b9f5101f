"""Build the libraries of a simulated card, over which onnxruntime-gpu loads and runs graphs with no GPU.

Run it with the Python that has onnxruntime-gpu, then point LD_LIBRARY_PATH at the folder. Placement, allocation and
the choice of kernels are ONNX Runtime's own. `card.c` is the CUDA runtime, and every other function only logs its name.
"""

import collections
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

RUNTIME = "libcudart.so.13"
# The parameters and the body of each function that does more than log its name.
BODIES = {
    "getInferLibVersion": ("", "return 101401;"),
    "cublasGemmEx": ("void *handle, int a, int b, int width", 'card_log("product %d", width);'),
}
# These only set things up, and would flood the log.
QUIET = "Register|Unregister|MathMode|SetStream"


def wanted_symbols():
    """What the wheel's providers leave undefined, by the library that owes it."""
    capi = Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi"
    wanted = collections.defaultdict(set, {"libcurand.so.10": set(), "libnvonnxparser.so.10": set()})
    for provider in capi.glob("libonnxruntime_providers_[ct]*.so"):
        for line in subprocess.check_output(["nm", "-Du", provider], text=True).splitlines():
            symbol, _, library = line.split()[-1].partition("@")
            if library.startswith("libcu"):
                wanted[library].add(symbol)
            elif not library and symbol.startswith(("cu", "create", "get")):
                wanted["libcuda.so.1" if symbol.startswith("cu") else "libnvinfer.so.10"].add(symbol)
    return wanted


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    card = Path(__file__).with_name("card.c").read_text()
    for library, symbols in sorted(wanted_symbols().items(), key=lambda item: item[0] != RUNTIME):
        source = card if library == RUNTIME else "void card_log(const char *, ...);\n"
        for name in sorted(name for name in symbols if not re.search(rf"[ *]{name}\(", source)):
            logged = "" if re.search(QUIET, name) else f'card_log("{name}");'
            parameters, body = BODIES.get(name, ("", logged))
            source += f"long {name}({parameters}) {{ {body} return 0; }}\n"
        flags = ["-O1", "-shared", "-fPIC", "-w", f"-Wl,-soname,{library}", "-Wl,--default-symver"]
        runtime = [] if library == RUNTIME else [folder / RUNTIME]
        command = ["gcc", *flags, "-xc", "-", "-xnone", *runtime, "-o", folder / library]
        subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
