"""Build do-nothing CUDA libraries, over which onnxruntime-gpu loads and places a graph with no GPU.

Run it with the Python that has onnxruntime-gpu, then point LD_LIBRARY_PATH at the folder. Placement, copies and
bindings are ONNX Runtime's own, but kernels compute nothing. Each function counts its calls in `calls_NAME`.
"""

import collections
import importlib.util
import subprocess
import sys
from pathlib import Path

# It poses as an sm_90 card under CUDA 13, with host memory for device memory.
BODIES = {
    "cudaGetDeviceCount": ("int*n", "*n=1;"),
    "cudaGetDevice": ("int*n", "*n=0;"),
    # cudaDeviceProp as ints: warpSize, maxThreadsPerBlock, major, multiProcessorCount.
    "cudaGetDeviceProperties": ("int*p", "memset(p,0,1008);p[77]=32;p[80]=1024;p[90]=9;p[96]=132;"),
    "cudaMemGetInfo": ("size_t*f,size_t*t", "*f=*t=16UL<<30;"),
    "getInferLibVersion": ("", "return 101401;"),
    **dict.fromkeys(
        ("cudaMalloc", "cudaMallocHost", "cudaHostAlloc"), ("void**p,size_t n", "return posix_memalign(p,256,n);")
    ),
    **dict.fromkeys(("cudaFree", "cudaFreeHost"), ("void*p", "free(p);")),
    **dict.fromkeys(("cudaMemcpy", "cudaMemcpyAsync"), ("void*d,void*s,size_t n", "memmove(d,s,n);")),
    **dict.fromkeys(("cudaGetErrorString", "cudaGetErrorName"), ("", 'return (long)"stub";')),
    **dict.fromkeys(("cudaRuntimeGetVersion", "cudaDriverGetVersion"), ("int*v", "*v=13000;")),
}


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
    for library, symbols in wanted_symbols().items():
        source = "#include <stdlib.h>\n#include <string.h>\n"
        for name in sorted(symbols):
            parameters, body = BODIES.get(name, ("", ""))
            source += f"long calls_{name}; long {name}({parameters}){{calls_{name}++;{body}return 0;}}\n"
        flags = ["-shared", "-fPIC", "-xc", f"-Wl,-soname,{library}", "-Wl,--default-symver"]
        subprocess.run(["gcc", *flags, "-", "-o", folder / library], input=source, text=True, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
