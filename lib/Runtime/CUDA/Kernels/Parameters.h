//===- Parameters.h - What the runtime's kernels take -----------*- C++ -*-===//
//
// Each kernel of Kernels.cu takes one of these by value. None has padding, so
// two launches are the same if their bytes are.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PARAMETERS_H
#define DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PARAMETERS_H

#include "dtensor/Runtime/AttentionABI.h"
#include "dtensor/Runtime/GpuABI.h"

namespace dtensor::runtime::kernels {

/// Every kernel has blocks of this many threads, which stride over its work.
constexpr int blockThreads = 256;
/// A block multiplies tiles of this many rows and columns. Attention with few
/// queries has shorter ones.
constexpr int tileSize = 64, shortTileRows = 16;
/// How many columns of attention's output or gradients a block makes at once.
constexpr int columnChunk = 2 * tileSize;

/// On the device, for each group: the sizes, addresses and leading dimensions
/// of its matmul, in the form that CUTLASS reads.
struct GroupTable {
  struct Sizes {
    int32_t m, n, k;
  };
  Sizes *sizes;
  const void **a, **b;
  void **c;
  int64_t *leadingA, *leadingB, *leadingC;
};

/// Fills in `table`, and zeroes the part of the result that no group writes.
/// That result is row-major if the terms are grouped.
struct PrepareGroups {
  DTensorGroupedMatmul call;
  GroupTable table;
  int64_t *failedCheck;
};

struct Matmul {
  DTensorMatmul call;
  /// If it is not null, it has each batch's sizes and addresses.
  GroupTable table;
  /// How many blocks share a batch's rows.
  int64_t rowSlices;
};

struct Attention {
  DTensorAttention call;
  /// Null, or for each sequence whether to leave it alone.
  const int32_t *isDone;
  /// How many blocks share a row's keys. If several do, each leaves its output
  /// and then its log-sum-exp in `parts`, for `attention_combine`.
  int64_t splits;
  float *parts;
};

/// Writes all that hides keys in `call` as terms to add to the scores.
struct AttentionBias {
  DTensorAttention call;
  void *bias;
  /// Of the dense bias. A size of 1 stands for all.
  int64_t sizes[4];
};

/// Writes each sequence's lengths for cuDNN.
struct AttentionLengths {
  enum Rule : int64_t {
    /// The keys end at `keyLengths`.
    AsGiven,
    /// They also end after the position of the one query.
    UpToQuery,
    /// They end exactly after the position of the last query.
    AtLastQuery,
  };
  DTensorAttention call;
  Rule rule;
  /// `isDone` is 0 for a sequence that has no keys or cannot follow the rule.
  /// cuDNN gets harmless lengths for it, and our kernel computes it afterwards.
  int32_t *queryLengths, *keyLengths, *isDone;
};

/// Converts batch x heads x length x width elements. The target's rows from
/// `sourceLength` on become zeros.
struct CopyHeads {
  DTensorHeads source, target;
  int64_t sourceType, targetType;
  int64_t sizes[4], sourceLength;
};

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PARAMETERS_H
