//===- NoGemm.cpp - In place of oneDNN, which the bundle lacks ------------===//

#include "Error.h"
#include "Gemm.h"

void dtensor::runtime::gemm(const DTensorGemm &) {
  fail("the GPU bundle's runtime has no matrix products for CPU programs");
}
