//===- Parameters.h - What the runtime's kernels take -----------*- C++ -*-===//
//
// Each kernel of Kernels.def takes one of these structs by value. None has
// padding, so Replay.h can compare two launches by their bytes.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PARAMETERS_H
#define DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PARAMETERS_H

#include "../../Support/Fingerprint.h"
#include "dtensor/Runtime/AttentionABI.h"
#include "dtensor/Runtime/GpuABI.h"
#include "dtensor/Runtime/PeerABI.h"

namespace dtensor::runtime::kernels {

/// The threads in a block, for every kernel but that of `Decode`. Each kernel
/// but those of `Fingerprints` and `PeerProof` loops until all of its work is
/// done, so it may be launched with any number of blocks.
constexpr int blockThreads = 256, decodeThreads = 128, warpLanes = 32;
/// A block multiplies tiles of `tileSize` rows and columns.
constexpr int tileSize = 64;
/// How many columns of attention's output or gradients a block makes at once.
constexpr int columnChunk = 2 * tileSize;
/// How many of those a lane loads at once in decoding.
constexpr int decodeColumns = columnChunk / warpLanes;

/// Arrays in device memory that describe the matmul of each group, laid out as
/// CUTLASS reads them: its sizes, addresses and leading dimensions.
struct GroupTable {
  struct Sizes {
    int32_t m, n, k;
  };
  Sizes *sizes;
  const void **a, **b;
  void **c;
  int64_t *leadingA, *leadingB, *leadingC;
};

/// The kernel fills in `table`, and zeroes the part of the result that no group
/// writes. If the contracted dimension is grouped, the result must be
/// row-major.
struct PrepareGroups {
  DTensorGroupedMatmul call;
  GroupTable table;
  int64_t *failedCheck;
};

struct Matmul {
  DTensorMatmul call;
  /// For a grouped matmul, the sizes and addresses of each matmul of the batch.
  /// Its pointers are null for a plain one.
  GroupTable table;
  /// How many blocks divide the rows of each matmul among them.
  int64_t rowSlices;
};

/// The kernel copies `addresses` to `target`, with a thread for each.
struct AddressList {
  static constexpr int capacity = 3 * DTENSOR_MAX_TOGETHER;
  const void **target;
  const void *addresses[capacity];
};

struct Attention {
  DTensorAttention call;
  /// For each sequence, whether cuDNN has computed it already, so that the
  /// kernel skips it. Null if cuDNN has computed none.
  const int32_t *isDone;
};

/// The attention of one query to some of its keys; see Decode.cuh.
struct alignas(16) DecodePart {
  float sums[columnChunk], top, total;
};

struct Decode : Attention {
  /// How many warps may divide the keys of a query. If several do, each chunk
  /// of the output needs that many parts, and one counter.
  int64_t splits;
  DecodePart *parts;
  uint32_t *arrivals;
};

/// The kernel sets the counters of dtensorGetArrivals to 0.
struct Arrivals {
  uint32_t *counters;
};

/// The kernel turns the mask, the causality and the window of `call` into a
/// dense bias, which cuDNN adds to the scores.
struct AttentionBias {
  DTensorAttention call;
  void *bias;
  /// The sizes of `bias`. It broadcasts along a dimension of size 1.
  int64_t sizes[4];
};

/// The kernel writes the numbers of queries and keys that cuDNN should take
/// from each sequence.
struct AttentionLengths {
  enum Rule : int64_t {
    /// The keys end at `keyLengths`.
    AsGiven,
    /// There is one query, and the keys also end after its position.
    UpToQuery,
    /// The keys must end exactly after the position of the last query, which is
    /// where cuDNN's bottom-right causal mask puts that query.
    AtLastQuery,
  };
  DTensorAttention call;
  Rule rule;
  /// `isDone` is 0 for a sequence that has no keys or cannot follow the rule.
  /// cuDNN gets harmless lengths for it, and our kernel computes it afterwards.
  int32_t *queryLengths, *keyLengths, *isDone;
};

/// The kernel copies a tensor of batch x heads x length x width, and converts
/// its type and strides. The target's rows from `sourceLength` on become zeros.
struct CopyHeads {
  DTensorHeads source, target;
  int64_t sourceType, targetType;
  int64_t sizes[4], sourceLength;
};

/// The blocks from `endBlocks[i - 1]` up to `endBlocks[i]` divide `tensors[i]`
/// among them. Each writes the fingerprint of its share to `parts`.
struct Fingerprints {
  /// A kernel's parameters may take 4 KiB.
  static constexpr int maxTensors = 96;
  Fingerprint *parts;
  Elements tensors[maxTensors];
  int64_t endBlocks[maxTensors];
};

/// The kernel, which has one block, sums `terms` over the group's ranks. Round
/// `i` sends the terms from `offsets[i]` up to `offsets[i + 1]`: a positive,
/// even number of them, which each fit in 32 bits. It leaves `*peers` as it is.
struct PeerProof {
  const DTensorPeers *peers;
  int64_t ranks, numRounds;
  const int64_t *offsets;
  const uint64_t *terms;
  uint64_t *sums;
};

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PARAMETERS_H
