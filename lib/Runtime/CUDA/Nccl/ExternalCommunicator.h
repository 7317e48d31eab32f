//===- ExternalCommunicator.h - Adopting an NCCL communicator ---*- C++ -*-===//
//
// Implements dtensorWorldLendCommunicator. A communicator that does not match
// the mesh would give wrong results or hang, so the ranks check it first.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_NCCL_EXTERNALCOMMUNICATOR_H
#define DTENSOR_LIB_RUNTIME_CUDA_NCCL_EXTERNALCOMMUNICATOR_H

#include "dtensor/Runtime/Nccl.h"

namespace dtensor::runtime {

class World;

/// Adopts the caller's NCCL communicator. All ranks call this together. It
/// fails on every rank, and adopts nothing, if any rank's communicator has
/// another device, size or order of ranks than `external` says.
void adoptCommunicator(World &world, const DTensorLoan &external);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_NCCL_EXTERNALCOMMUNICATOR_H
