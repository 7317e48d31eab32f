//===- Convolution.h - Convolutions through cuDNN ---------------*- C++ -*-===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_CONVOLUTION_H
#define DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_CONVOLUTION_H

#include "CUDA/Queue.h"

namespace dtensor::runtime {

/// Implements `dtensorConvolution`.
void convolve(Queue &queue, const DTensorConvolution &call);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_CONVOLUTION_H
