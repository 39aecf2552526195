// The driver's one device, its context and its memory.
#include "shim.h"

namespace shim {
static char primary;
static thread_local CUcontext current;
static cuuint64_t release_threshold;

CUresult refusal() { return current ? sticky_fault : CUDA_ERROR_INVALID_CONTEXT; }

struct Allocation {
  size_t bytes;
  // Memory from the pool is the device's only once its stream has come so far.
  bool ready;
};
static auto& allocations = forever<std::map<uintptr_t, Allocation>>();
static size_t used_bytes;

static size_t total_bytes() { return setting("memory", 8l << 30); }

Range allocation_at(uintptr_t address) {
  auto nearest = allocations.upper_bound(address);
  if (nearest == allocations.begin() || !(--nearest)->second.ready) return {};
  const Range range{nearest->first, nearest->second.bytes};
  return range.holds(address, 0) ? range : Range{};
}

char* device_bytes(const void* address, size_t bytes) {
  if (bytes && !allocation_at((uintptr_t)address).holds((uintptr_t)address, bytes))
    throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, format("%zu bytes at %p are not in one allocation", bytes, address)};
  return (char*)address;
}

static CUresult allocate(CUdeviceptr* address, size_t bytes, bool ready) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  void* memory;
  if (bytes > total_bytes() - used_bytes || posix_memalign(&memory, 256, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  // NaN in every float type, so that a result which was never written shows.
  memset(memory, 0xff, bytes);
  allocations[*address = (uintptr_t)memory] = {bytes, ready};
  used_bytes += bytes;
  return CUDA_SUCCESS;
}

static void release(CUdeviceptr address) {
  const auto found = allocations.find(address);
  if (found == allocations.end() || !found->second.ready) misuse(format("%#llx is freed, but not allocated", address));
  used_bytes -= found->second.bytes;
  allocations.erase(found);
  free((void*)address);
}

static const std::map<CUresult, const char*>& status_names() {
#define NAMED(name)                        \
  {                                        \
    CUDA_ERROR_##name, "CUDA_ERROR_" #name \
  }
  static const auto& names = *new std::map<CUresult, const char*>{NAMED(INVALID_VALUE),
                                                                  NAMED(OUT_OF_MEMORY),
                                                                  NAMED(INVALID_CONTEXT),
                                                                  NAMED(INVALID_DEVICE),
                                                                  NAMED(INVALID_IMAGE),
                                                                  NAMED(NO_BINARY_FOR_GPU),
                                                                  NAMED(NOT_FOUND),
                                                                  NAMED(NOT_READY),
                                                                  NAMED(NOT_SUPPORTED),
                                                                  NAMED(ILLEGAL_ADDRESS),
                                                                  NAMED(MISALIGNED_ADDRESS),
                                                                  NAMED(ILLEGAL_INSTRUCTION),
                                                                  NAMED(LAUNCH_FAILED),
                                                                  NAMED(LAUNCH_OUT_OF_RESOURCES),
                                                                  NAMED(ILLEGAL_STATE),
                                                                  NAMED(INVALID_HANDLE),
                                                                  NAMED(STREAM_CAPTURE_UNSUPPORTED),
                                                                  NAMED(STREAM_CAPTURE_INVALIDATED),
                                                                  NAMED(STREAM_CAPTURE_ISOLATION),
                                                                  NAMED(STREAM_CAPTURE_IMPLICIT),
                                                                  NAMED(STREAM_CAPTURE_WRONG_THREAD)};
  return names;
}

template <class T, class U>
static CUresult give(T* to, U value) {
  *to = (T)value;
  return CUDA_SUCCESS;
}
}  // namespace shim
using namespace shim;

EXPORT CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
EXPORT CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
EXPORT CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "on the host shim"); }
EXPORT CUresult cuGetErrorName(CUresult status, const char** name) {
  const auto found = status_names().find(status);
  return found == status_names().end() ? CUDA_ERROR_INVALID_VALUE : give(name, found->second);
}

EXPORT CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return ordinal ? CUDA_ERROR_INVALID_DEVICE : give(device, 0);
}
EXPORT CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, total_bytes()); }
EXPORT CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  snprintf(name, room, "host shim");
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, arch() / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, arch() % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, setting("multiprocessors", 132));
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return give(value, setting("pools", 1));
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, most_shared_bytes());
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, &primary); }
EXPORT CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
EXPORT CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
  return context && context != (CUcontext)&primary ? CUDA_ERROR_INVALID_CONTEXT : give(&current, context);
}

EXPORT CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice) { return give(pool, &release_threshold); }
EXPORT CUresult cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void* value) {
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_NOT_SUPPORTED;
  return give((cuuint64_t*)value, release_threshold);
}
EXPORT CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void* value) {
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_NOT_SUPPORTED;
  return give(&release_threshold, *(cuuint64_t*)value);
}

EXPORT CUresult cuMemGetInfo(size_t* spare, size_t* total) {
  ENTER();
  *total = total_bytes();
  return give(spare, *total - used_bytes);
}

EXPORT CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER();
  TRY(unsafe_in_capture());
  return allocate(address, bytes, true);
}

// The real one may wait for the device, but does not promise to.
EXPORT CUresult cuMemFree(CUdeviceptr address) {
  ENTER();
  TRY(unsafe_in_capture());
  if (address) release(address);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  ENTER(stream);
  if (!setting("pools", 1)) return CUDA_ERROR_NOT_SUPPORTED;
  if (is_capturing(stream)) misuse("memory from the pool would exist only while the captured graph ran");
  TRY(unsafe_in_capture());
  if (bytes == 0) return give(address, 0);
  TRY(allocate(address, bytes, false));
  return enqueue(stream, [at = *address] { allocations.at(at).ready = true; });
}

EXPORT CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  ENTER(stream);
  if (is_capturing(stream)) misuse("a captured graph would free memory that is not its own");
  TRY(unsafe_in_capture());
  return address ? enqueue(stream, [=] { release(address); }) : CUDA_SUCCESS;
}

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER(stream);
  if (is_capturing(stream)) misuse("a captured graph would read host memory that is gone");
  const auto staged = std::make_shared<string>((const char*)from, bytes);
  return enqueue(stream, [=] { staged->copy(device_bytes((void*)to, bytes), bytes); });
}

// To pageable memory, which makes it wait.
EXPORT CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER(stream);
  if (is_capturing(stream)) misuse("a captured graph would write host memory that is gone");
  TRY(enqueue(stream, [=] { std::copy_n(device_bytes((void*)from, bytes), bytes, (char*)to); }));
  return synchronize(stream);
}

EXPORT CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER(stream);
  return enqueue(stream, [=] { std::copy_n(device_bytes((void*)from, bytes), bytes, device_bytes((void*)to, bytes)); });
}

EXPORT CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  ENTER(stream);
  return enqueue(stream, [=] { std::fill_n(device_bytes((void*)to, bytes), bytes, byte); });
}
