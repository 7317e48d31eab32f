//===- CpuReplicas.h - Comparing replicas on the CPU ------------*- C++ -*-===//
//
// On the CPU, replicas nearly always have the same bits. So a rank's word for
// one that has no stamp is a hash, and the run's handshake settles the matter.
// Fingerprints, and a second rendezvous, are needed only if the words differ.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CPU_CPUREPLICAS_H
#define DTENSOR_LIB_RUNTIME_CPU_CPUREPLICAS_H

#include "Core/Replicas.h"

namespace dtensor::runtime {

/// A nonzero hash of `bytes`, which is the same for any number of threads.
uint64_t hashBytes(std::string_view bytes);

Fingerprint takeFingerprint(const Elements &tensor);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CPU_CPUREPLICAS_H
