// The CUDA runtime of a simulated card. It allocates, copies and keeps a log, and its kernels compute nothing.
//
// CARD_BYTES is each card's memory, CARD_SM its architecture, and CARD_LOG the log's file. The host can't touch device
// memory: its addresses lie in a region with no access, and copies go to a shadow of that region. Each line of the log
// is an event. One that starts with "fault" is something that a real card would refuse.

#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define ADDRESSES (1UL << 41)
#define LARGE_PAGE (2UL << 20)
// Larger copies are logged and not made, so that a model's weights need no memory of the host's.
#define LARGEST_COPY (1UL << 20)
#define MOST_ALLOCATIONS 100000
#define KERNEL_SLOTS (1 << 17)

enum { OUT_OF_MEMORY = 2, ILLEGAL_ADDRESS = 700 };
enum { TO_DEVICE = 1, TO_HOST = 2, WITHIN_DEVICE = 3, INFERRED = 4 };
typedef struct { unsigned x, y, z; } Size;

// A test sets `card_broken` to make every later call fail, as after an illegal address.
long card_held, card_broken;
static long capacity, architecture, capturing, device, last_error;
static char *region, *shadow;
static size_t next_offset;
static FILE *events;
static struct { char *start; size_t size; } allocations[MOST_ALLOCATIONS];
static int allocation_count;
static struct { void *handle; char *name; char *binary; } kernels[KERNEL_SLOTS];
static __thread struct { Size grid, block; size_t shared; void *stream; } configuration;

__attribute__((constructor)) static void start(void) {
  capacity = getenv("CARD_BYTES") ? atol(getenv("CARD_BYTES")) : 80000000000L;
  architecture = getenv("CARD_SM") ? atol(getenv("CARD_SM")) : 90;
  events = fopen(getenv("CARD_LOG") ?: "/dev/null", "w");
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  region = mmap(0, ADDRESSES, PROT_NONE, flags, -1, 0);
  shadow = mmap(0, ADDRESSES, PROT_READ | PROT_WRITE, flags, -1, 0);
}

void card_log(const char *format, ...) {
  va_list values;
  va_start(values, format);
  flockfile(events);
  if (capturing) fputs("captured ", events);
  vfprintf(events, format, values);
  fputc('\n', events);
  funlockfile(events);
  va_end(values);
}

void card_flush(void) { fflush(events); }

static long status(void) { return card_broken ? ILLEGAL_ADDRESS : 0; }
static long succeed(void) { return 0; }

static void forbid_in_capture(const char *what) {
  if (capturing) fprintf(events, "fault %s in a capture\n", what);
}

// The device.

static int shared_memory(void) {
  return architecture == 75 ? 65536 : architecture == 80 ? 166912 : architecture == 90 ? 232448 : 101376;
}
static int threads(void) { return architecture == 75 ? 1024 : architecture == 80 || architecture == 90 ? 2048 : 1536; }

// By its number in cudaDeviceAttr.
static int attribute(int number) {
  switch (number) {
    case 1: return 1024;
    case 5: return 2147483647;
    case 6: case 7: return 65535;
    case 8: return 49152;
    case 10: return 32;
    case 16: return 128;
    case 39: return threads();
    case 75: return architecture / 10;
    case 76: return architecture % 10;
    case 81: return shared_memory() + 1024;
    case 95: return 1;
    case 97: return shared_memory();
    default: return 0;
  }
}

long cudaDeviceGetAttribute(int *value, int number) { *value = attribute(number); return 0; }

long cudaGetDeviceProperties(int *fields) {
  // Each pair is a place in cudaDeviceProp, counted in ints, and the attribute that belongs there.
  static const int places[][2] = {{74, 8}, {77, 10}, {80, 1}, {81, 1}, {82, 1}, {84, 5}, {85, 6}, {86, 7}, {90, 75},
                                  {91, 76}, {96, 16}, {151, 39}, {156, 81}, {167, 95}, {168, 97}};
  memset(fields, 0, 1008);
  for (int i = 0; i < sizeof places / sizeof *places; i++) fields[places[i][0]] = attribute(places[i][1]);
  *(long *)(fields + 72) = capacity;
  fields[83] = 64;
  return 0;
}

long cudaGetDeviceCount(int *count) { *count = 2; return 0; }
long cudaGetDevice(int *number) { *number = device; return 0; }
long cudaSetDevice(int number) { device = number; return 0; }
long cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
long cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
long cudaPeekAtLastError(void) { return status() ?: last_error; }
long cudaGetLastError(void) { long error = cudaPeekAtLastError(); last_error = 0; return error; }
char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : "an illegal memory access"; }
char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// Hopper's grouped products look up one driver function, to describe their tensors.
long cudaGetDriverEntryPointByVersion(char *name, void **function, int version, long flags, int *found) {
  *function = succeed;
  if (found) *found = 0;
  return 0;
}

// Memory.

static int on_device(char *address) { return region <= address && address < region + ADDRESSES; }
static char *reachable(char *address) { return on_device(address) ? shadow + (address - region) : address; }

static size_t in_pages(size_t size) {
  size_t page = size >= LARGE_PAGE / 2 ? LARGE_PAGE : 4096;
  return (size + page - 1) / page * page;
}

long cudaMemGetInfo(size_t *free_bytes, size_t *total) { *free_bytes = capacity - card_held; *total = capacity; return 0; }

long cudaMalloc(char **address, size_t size) {
  forbid_in_capture("an allocation");
  if (card_held + in_pages(size) > capacity) {
    card_log("out_of_memory %zu", size);
    return last_error = OUT_OF_MEMORY;
  }
  card_log("allocate %zu on_device_%ld", size, device);
  *address = allocations[allocation_count].start = region + next_offset;
  allocations[allocation_count++].size = size;
  next_offset += in_pages(size) + 4096;
  card_held += in_pages(size);
  return 0;
}

long cudaFree(char *address) {
  forbid_in_capture("a free");
  for (int i = 0; address && i < allocation_count; i++) {
    if (allocations[i].start != address) continue;
    card_held -= in_pages(allocations[i].size);
    madvise(reachable(address), in_pages(allocations[i].size), MADV_DONTNEED);
    allocations[i] = allocations[--allocation_count];
  }
  return 0;
}

long cudaMallocHost(void **address, size_t size) { *address = calloc(1, size + 256); return 0; }
long cudaHostAlloc(void **address, size_t size) { return cudaMallocHost(address, size); }

static void require_allocated(char *address, size_t size) {
  if (!on_device(address) || !size) return;
  for (int i = allocation_count; i--;)
    if (allocations[i].start <= address && address + size <= allocations[i].start + allocations[i].size) return;
  fprintf(events, "fault %zu bytes lie outside every allocation\n", size);
}

long cudaMemcpyAsync(char *target, char *source, size_t size, int direction) {
  int to_device = direction == TO_DEVICE || direction == WITHIN_DEVICE;
  int from_device = direction == TO_HOST || direction == WITHIN_DEVICE;
  if (size && direction != INFERRED && (on_device(target) != to_device || on_device(source) != from_device))
    fprintf(events, "fault a copy names the wrong direction\n");
  if (direction != WITHIN_DEVICE) forbid_in_capture("a copy with the host");
  require_allocated(target, size);
  require_allocated(source, size);
  card_log("%s %zu", direction == TO_HOST ? "to_host" : direction == TO_DEVICE ? "to_device" : "copy", size);
  if (size <= LARGEST_COPY) memmove(reachable(target), reachable(source), size);
  return status();
}

long cudaMemcpy(char *target, char *source, size_t size, int direction) {
  forbid_in_capture("a blocking copy");
  return cudaMemcpyAsync(target, source, size, direction);
}

long cudaMemsetAsync(char *address, int value, size_t size) {
  require_allocated(address, size);
  card_log("memset");
  return status();
}

long cudaMemset2DAsync(char *address, size_t pitch, int value, size_t width, size_t rows) {
  if (width > pitch) fprintf(events, "fault a rectangle is wider than its rows\n");
  return cudaMemsetAsync(address, value, pitch * (rows - 1) + width);
}

long cudaMemcpy2DAsync(char *target, size_t target_pitch, char *source, size_t source_pitch, size_t width, size_t rows) {
  require_allocated(target, target_pitch * (rows - 1) + width);
  require_allocated(source, source_pitch * (rows - 1) + width);
  card_log("copy %zu", width * rows);
  return status();
}

long cudaMemcpyFromSymbol(void *target, void *symbol, size_t size) {
  forbid_in_capture("a blocking copy");
  memset(target, 0, size);
  return 0;
}

// Streams and graphs.

long cudaStreamCreate(void **stream) { *stream = malloc(1); return 0; }
long cudaStreamCreateWithFlags(void **stream) { return cudaStreamCreate(stream); }
long cudaStreamSynchronize(void) { forbid_in_capture("a wait"); card_log("wait"); return status(); }
long cudaDeviceSynchronize(void) { return cudaStreamSynchronize(); }
long cudaStreamBeginCapture(void *stream, int mode) { card_log("capture mode_%d", mode); capturing = 1; return 0; }
long cudaStreamIsCapturing(void *stream, int *answer) { *answer = capturing; return 0; }
long cudaStreamEndCapture(void *stream, void **graph) { capturing = 0; *graph = malloc(1); return 0; }
long cudaGraphInstantiate(void **executable) { *executable = malloc(1); return 0; }
long cudaGraphLaunch(void) { card_log("replay"); return status(); }

// Kernels.

static int slot_of(void *handle) {
  unsigned slot = ((size_t)handle >> 4) * 2654435761u % KERNEL_SLOTS;
  while (kernels[slot].handle && kernels[slot].handle != handle) slot = (slot + 1) % KERNEL_SLOTS;
  return slot;
}

void *__cudaRegisterFatBinary(void **wrapper) { return wrapper[1]; }

long __cudaRegisterFunction(char *binary, void *handle, char *device_name, char *name) {
  int slot = slot_of(handle);
  kernels[slot].handle = handle;
  kernels[slot].name = name;
  kernels[slot].binary = binary;
  return 0;
}

// A fat binary lists entries. PTX, of kind 1, runs on any later card, and machine code only within its generation.
static int has_code_for_card(char *binary) {
  char *end = binary + 16 + *(long *)(binary + 8);
  for (char *entry = binary + 16; entry < end; entry += *(int *)(entry + 4) + *(long *)(entry + 8)) {
    int built_for = *(int *)(entry + 28);
    if (built_for <= architecture && (*(short *)entry == 1 || built_for / 10 == architecture / 10)) return 1;
  }
  return 0;
}

long __cudaPushCallConfiguration(Size grid, Size block, size_t shared, void *stream) {
  configuration = (typeof(configuration)){grid, block, shared, stream};
  return 0;
}

long __cudaPopCallConfiguration(Size *grid, Size *block, size_t *shared, void **stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared = configuration.shared;
  *stream = configuration.stream;
  return 0;
}

long __cudaGetKernel(void **kernel, void *handle) { *kernel = handle; return 0; }

long cudaLaunchKernel(void *kernel, Size grid, Size block, void **arguments, size_t shared, void *stream) {
  int slot = slot_of(kernel);
  char *name = kernels[slot].name ?: "unknown";
  if (kernels[slot].binary && !has_code_for_card(kernels[slot].binary)) fprintf(events, "fault no code for %s\n", name);
  if (shared > shared_memory()) fprintf(events, "fault too much shared memory for %s\n", name);
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || block.x * block.y * block.z > 1024)
    fprintf(events, "fault a bad grid for %s\n", name);
  card_log("kernel %s", name);
  return status();
}

long __cudaLaunchKernel(void *kernel, Size grid, Size block, void **arguments, size_t shared, void *stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

long cudaLaunchCooperativeKernel(void *kernel, Size grid, Size block, void **arguments, size_t shared, void *stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

long cudaLaunchKernelExC(typeof(configuration) *launch, void *kernel) {
  return cudaLaunchKernel(kernel, launch->grid, launch->block, 0, launch->shared, launch->stream);
}

long cudaFuncGetAttributes(int *fields) {
  memset(fields, 0, 64);
  fields[6] = 1024;
  fields[7] = 32;
  fields[8] = fields[9] = architecture;
  return 0;
}

// Attribute 8 is the shared memory that a kernel asks for.
long cudaFuncSetAttribute(void *kernel, int number, int value) {
  return number == 8 && value > shared_memory() ? (last_error = 1) : 0;
}

long cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }
