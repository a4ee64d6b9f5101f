"""Build do-nothing CUDA libraries, over which onnxruntime-gpu loads and places a graph with no GPU.

Run it with the Python that has onnxruntime-gpu, then point LD_LIBRARY_PATH at the folder. Placement, copies and
bindings are ONNX Runtime's own, but kernels compute nothing. Each function counts its calls in `calls_NAME`,
or in `captured_NAME` while a CUDA graph is being captured. `seen_NAME` counts what a real device would mind.
"""

import collections
import importlib.util
import subprocess
import sys
from pathlib import Path

# It poses as two H100s under CUDA 13, with host memory for device memory.
# cudaDeviceProp as ints: shared memory, the warp, block and grid sizes, the major version, and the multiprocessors.
PROPERTIES = {74: 49152, 156: 233472, 168: 232448, 77: 32, 80: 1024, 81: 1024, 82: 1024, 83: 64}
PROPERTIES |= {84: 2**31 - 1, 85: 65535, 86: 65535, 90: 9, 96: 132, 151: 2048}
# The same by cudaDeviceAttr.
ATTRIBUTES = {8: 49152, 97: 232448, 10: 32, 1: 1024, 5: 2**31 - 1, 75: 9, 16: 132, 39: 2048}
BODIES = {
    "cudaGetDeviceCount": ("int*n", "*n=2;"),
    "cudaGetDevice": ("int*n", "*n=device;"),
    "cudaSetDevice": ("int n", "device=n;"),
    "cudaGetDeviceProperties": ("int*p", "memset(p,0,1008);" + "".join(f"p[{i}]={v};" for i, v in PROPERTIES.items())),
    "cudaDeviceGetAttribute": ("int*v,int a", "*v=" + "".join(f"a=={a}?{v}:" for a, v in ATTRIBUTES.items()) + "0;"),
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags": ("int*n", "*n=2;"),
    "cudaMemGetInfo": ("size_t*f,size_t*t", 'char*s=getenv("STUB_FREE_BYTES");*f=*t=s?atol(s):16L<<30;'),
    # Hopper's grouped products look up one driver function, to describe their tensors.
    "cudaGetDriverEntryPointByVersion": ("char*s,void**f,int v,long flags,int*found", "*f=succeed;if(found)*found=0;"),
    "getInferLibVersion": ("", "return 101401;"),
    **dict.fromkeys(
        ("cudaMalloc", "cudaMallocHost", "cudaHostAlloc"),
        (
            "void**p,size_t n",
            "if(posix_memalign(p,256,n))return 2;memset(*p,0,n);seen_allocations_on_device_0+=!device;"
            "seen_bytes_held+=malloc_usable_size(*p);",
        ),
    ),
    **dict.fromkeys(("cudaFree", "cudaFreeHost"), ("void*p", "seen_bytes_held-=malloc_usable_size(p);free(p);")),
    # Kinds 1, 2 and 3 are to the device, to the host, and within the device.
    **dict.fromkeys(
        ("cudaMemcpy", "cudaMemcpyAsync"),
        (
            "void*d,void*s,size_t n,int kind",
            "memmove(d,s,n);seen_bytes_to_host+=kind==2?n:0;seen_host_copies_in_capture+=capturing&&kind!=3;",
        ),
    ),
    **dict.fromkeys(("cudaStreamCreate", "cudaStreamCreateWithFlags"), ("void**s", "*s=malloc(1);")),
    "cudaStreamBeginCapture": ("", "capturing=1;"),
    "cudaStreamIsCapturing": ("void*s,int*status", "*status=capturing;"),
    "cudaStreamEndCapture": ("void*s,void**graph", "capturing=0;*graph=malloc(1);"),
    "cudaGraphInstantiate": ("void**exec", "*exec=malloc(1);"),
    "__cudaPushCallConfiguration": ("struct{unsigned x,y,z;}grid", "seen_empty_launches+=!(grid.x&&grid.y&&grid.z);"),
    **dict.fromkeys(("cudaGetErrorString", "cudaGetErrorName"), ("", 'return (long)"stub";')),
    **dict.fromkeys(("cudaRuntimeGetVersion", "cudaDriverGetVersion"), ("int*v", "*v=13000;")),
}
SEEN = ("bytes_to_host", "host_copies_in_capture", "empty_launches", "allocations_on_device_0", "bytes_held")
RUNTIME = "libcudart.so.13"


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
    shared = ",".join(["capturing", "device", *(f"seen_{name}" for name in SEEN)])
    for library, symbols in sorted(wanted_symbols().items(), key=lambda item: item[0] != RUNTIME):
        source = "".join(f"#include <{name}.h>\n" for name in ("malloc", "stdlib", "string"))
        source += f"{'' if library == RUNTIME else 'extern'} long {shared};\n"
        source += "static long succeed(){return 0;}\n"
        for name in sorted(symbols):
            parameters, body = BODIES.get(name, ("", ""))
            count = f"if(capturing)captured_{name}++;else calls_{name}++;"
            source += f"long calls_{name},captured_{name}; long {name}({parameters}){{{count}{body}return 0;}}\n"
        flags = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{library}", "-Wl,--default-symver", "-xc", "-", "-xnone"]
        runtime = [] if library == RUNTIME else [folder / RUNTIME]
        subprocess.run(["gcc", *flags, *runtime, "-o", folder / library], input=source, text=True, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
