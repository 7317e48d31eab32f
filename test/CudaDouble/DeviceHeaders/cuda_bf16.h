//===- cuda_bf16.h - bf16, for clang ----------------------------*- C++ -*-===//

#ifndef DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_CUDA_BF16_H
#define DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_CUDA_BF16_H

#include "cuda_fp16.h"

using __nv_bfloat16 = __bf16;
static __device__ float __bfloat162float(__nv_bfloat16 x) { return x; }
static __device__ __nv_bfloat16 __float2bfloat16_rn(float x) { return x; }

#endif // DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_CUDA_BF16_H
