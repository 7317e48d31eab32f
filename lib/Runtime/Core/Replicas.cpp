//===- Replicas.cpp - Comparing the replicas of arguments -----------------===//

#include "Core/Replicas.h"

#include <algorithm>
#include <cmath>

using namespace dtensor::runtime;

std::vector<Replica>
dtensor::runtime::readReplicas(const Manifest &manifest,
                               std::span<const DTensorReplica> replicas) {
  std::vector<Replica> result;
  for (const DTensorReplica &given : replicas) {
    auto argument = static_cast<size_t>(given.argument);
    if (argument >= manifest.numArguments ||
        manifest.tensors[argument].elementBytes == 0)
      fail("the program has no tensor argument ", given.argument);
    if (given.role < DTENSOR_DATA || given.role > DTENSOR_GRADIENT)
      fail("a replica cannot have the role ", given.role);
    if (!given.name || !given.advice)
      fail("a replica's name or advice is null");
    const TensorRecord &tensor = manifest.tensors[argument];
    std::vector<int> firstHolders(manifest.numRanks);
    for (const std::vector<int> &group :
         groupsAlong(manifest.mesh, tensor.replicatedAxes))
      for (int rank : group)
        firstHolders[rank] = group.front();
    result.push_back({argument, tensor.elementType,
                      static_cast<DTensorRole>(given.role), given.name,
                      given.advice, std::move(firstHolders)});
  }
  return result;
}

/// The distance that rounding may put between replicas, relative to their norm.
static double getRelativeLimit(DTensorElementType type, bool isGpu) {
  if (type == DTENSOR_F64)
    return 0x1p-30;
  // On a GPU, an f32 may have been computed in bf16 or TF32, with atomics or
  // with algorithms that each rank has tuned for itself. This limit is at least
  // four steps of bf16 in every element.
  if (type == DTENSOR_BF16 || isGpu)
    return 0x1p-5;
  return type == DTENSOR_F16 ? 0x1p-8 : 0x1p-15;
}

bool Tolerance::areClose(const Replica &replica, const Fingerprint &a,
                         const Fingerprint &b) {
  // Where an overflow begins is a matter of rounding. A loss scaler skips the
  // step, and without one the infinities show.
  if (isGpu && replica.role == DTENSOR_GRADIENT && (a.hash || b.hash))
    return true;
  if (a.hash != b.hash)
    return false;
  double squares = 0;
  for (int i = 0; i < Fingerprint::numSums; ++i)
    squares += (a.sums[i] - b.sums[i]) * (a.sums[i] - b.sums[i]);
  double distance = std::sqrt(squares / Fingerprint::weightSquare);
  double limit = getRelativeLimit(replica.type, isGpu) *
                 std::sqrt(std::max(a.squares, b.squares));
  if (!mayDrift || replica.role != DTENSOR_PARAMETER)
    return distance <= limit;

  // Adam turns a gradient that is only rounding noise, as that of attention's
  // key bias is, into steps of the learning rate's size. So a parameter's
  // replicas may walk apart without bound, and only a jump is an error.
  constexpr double largestStep = 0x1p-7;
  double &drift = drifts[replica.name], root = std::sqrt(a.count);
  if (!(distance <= limit + (2 * drift + largestStep) * root))
    return false;
  drift = std::max(drift, distance / root);
  return true;
}

std::string Tolerance::judge(const Replica &replica,
                             const Stated<Fingerprint> &fingerprints,
                             size_t index, const Peers &peers,
                             std::string_view when) {
  for (int rank = 1; rank < peers.getSize(); ++rank) {
    int first = replica.firstHolders[rank];
    Fingerprint a = fingerprints.get(first, index);
    Fingerprint b = fingerprints.get(rank, index);
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): NaN equals itself.
    if (std::memcmp(&a, &b, sizeof(a)) != 0 && !areClose(replica, a, b))
      return concat(replica.name, " must be replicated, but ranks ",
                    peers.numberOf(first), " and ", peers.numberOf(rank),
                    " hold different values", when, "; ", replica.advice);
  }
  return {};
}
