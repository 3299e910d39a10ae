// FlashInfer's own planner as a library for ctypes. It asks the CUDA runtime only about the device,
// and to copy its plan there, so the linker sends those calls here and no GPU is needed.
#include <algorithm>
#include <cstring>
#include <flashinfer/attention/scheduler.cuh>

// An A100.
extern "C" cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  switch (name) {
    case cudaDevAttrMultiProcessorCount: *value = 108; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    default: *value = 166912;  // The sizes of its shared memory.
  }
  return cudaSuccess;
}

extern "C" cudaError_t __wrap_cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

extern "C" cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes,
                                              cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

// `n` has the numbers that the Python wrapper passes, from `total_num_rows` on.
extern "C" bool plan(void* floats, size_t float_bytes, void* ints, void* pinned, size_t int_bytes,
                     int* query_offsets, int* kv_offsets, const int64_t* n, int64_t* launch) try {
  flashinfer::PrefillPlanInfo info;
  auto status = flashinfer::PrefillPlan<int>(
      floats, float_bytes, ints, pinned, int_bytes, info, query_offsets, kv_offsets, n[0], n[1],
      n[2], n[3], n[6], n[7], n[4], n[5], 2, n[9], n[10], n[11], n[12], n[13], n[14], nullptr);
  auto fields = info.ToVector();
  std::copy(fields.begin(), fields.end(), launch);
  return status == cudaSuccess;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return false;
}
