//===- math.h - libdevice's functions, for clang ----------------*- C++ -*-===//

#ifndef DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_MATH_H
#define DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_MATH_H

#include "cuda_fp16.h"

#define INFINITY __builtin_inff()

extern "C" {
__device__ float __nv_expf(float);
__device__ float __nv_logf(float);
__device__ float __nv_fmaxf(float, float);
__device__ double __nv_tanh(double);
}
#define expf __nv_expf
#define logf __nv_logf
#define fmaxf __nv_fmaxf
#define tanh __nv_tanh

#endif // DTENSOR_TEST_CUDADOUBLE_DEVICEHEADERS_MATH_H
