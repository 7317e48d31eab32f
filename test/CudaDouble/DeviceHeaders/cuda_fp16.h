//===- cuda_fp16.h - CUDA's built-ins, for clang ----------------*- C++ -*-===//
//
// The runtime's own kernels are compiled a second time, to the LLVM IR that the
// double runs. NVIDIA's headers are full of inline PTX, so this folder has what
// those kernels use of them.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_CUDA_FP16_H
#define DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_CUDA_FP16_H

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __grid_constant__ __attribute__((grid_constant))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads) __attribute__((launch_bounds(threads)))

#include <__clang_cuda_builtin_vars.h>

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

template <typename T>
static __device__ T __ldcg(const T *address) {
  return *address;
}
static __device__ void __threadfence() { __nvvm_membar_gl(); }
static __device__ void __threadfence_system() { __threadfence(); }
static __device__ unsigned atomicInc(unsigned *address, unsigned last) {
  return __nvvm_atom_inc_gen_ui(address, last);
}
static __device__ float __uint_as_float(unsigned bits) {
  return __builtin_bit_cast(float, bits);
}

template <typename T>
static __device__ T __shfl_sync(unsigned mask, T value, int lane) {
  return __builtin_bit_cast(
      T, __nvvm_shfl_sync_idx_i32(mask, __builtin_bit_cast(int, value), lane,
                                  /*last lane=*/31));
}
/// On the double, the lanes of a warp meet only in shuffles.
static __device__ void __syncwarp() { __shfl_sync(~0U, 0, 0); }
static __device__ float __shfl_xor_sync(unsigned mask, float value, int lanes) {
  return __nvvm_shfl_sync_bfly_f32(mask, value, lanes, /*last lane=*/31);
}

extern "C" {
__device__ void cudaTriggerProgrammaticLaunchCompletion() __asm__(
    "llvm.nvvm.griddepcontrol.launch.dependents");
__device__ void
cudaGridDependencySynchronize() __asm__("llvm.nvvm.griddepcontrol.wait");
}

using __half = _Float16;
static __device__ __half __ushort_as_half(unsigned short bits) {
  return __builtin_bit_cast(__half, bits);
}
static __device__ float __half2float(__half x) { return x; }
static __device__ __half __float2half_rn(float x) { return x; }

#endif // DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_CUDA_FP16_H
