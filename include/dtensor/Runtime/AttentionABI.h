//===- AttentionABI.h - How a program asks for attention ----------*- C -*-===//
//
// `compute.attention` and `compute.attention_backward` as a call, which the
// runtime answers: with its own kernel on the CPU, and with cuDNN on a GPU.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_ATTENTIONABI_H
#define DTENSOR_RUNTIME_ATTENTIONABI_H

#include "dtensor/Runtime/ProgramABI.h"

#ifdef __cplusplus
extern "C" {
#endif

/// A matrix for each batch and head. Strides count elements. The last is 1, but
/// each of a mask's is 0 where it broadcasts.
typedef struct DTensorHeads {
  void *data;
  int64_t strides[4];
} DTensorHeads;

/// An integer for each sequence of the batch, in the memory of the program's
/// buffers. `data` is null if there are none, and `stride` may be 0.
typedef struct DTensorPerSequence {
  const int64_t *data;
  int64_t stride;
} DTensorPerSequence;

/// Shapes and element types are those of the ops. Any size may be 0.
///
/// Query `i` of sequence `b` is at the position
/// `p = i + queryOffset + queryOffsets[b]`, which may have any value. It sees
/// key `j` if all of these that apply hold: `j <= p` if `isCausal`,
/// `j > p - window`, `j < keyLengths[b]`, and the mask.
typedef struct DTensorAttention {
  /// A DTensorElementType each. `maskType` is -1 if there is no mask.
  int64_t elementType, maskType;
  int64_t isCausal, isBackward;
  double scale;
  int64_t batch, heads, keyHeads, queries, keys, width, valueWidth;
  DTensorHeads query, key, value, mask;
  /// The forward writes these and the backward reads them. The log-sum-exp has
  /// a width of 1.
  DTensorHeads output, logSumExp;
  /// Only for the backward, which reads the first and writes the others.
  DTensorHeads outputGradient, queryGradient, keyGradient, valueGradient;

  // A program of format 1 passes only the fields above. For all that follow, 0
  // means what it did.

  /// Bits 0, 1 and 2 say that the gradient of the query, the key or the value
  /// has `elementType`. Otherwise it has the type of the log-sum-exp.
  int64_t narrowGradients;
  /// Whether `queries` or `keys` depends on the program's symbolic sizes.
  int64_t hasSymbolicLengths;
  /// 0 if there is no window. Only causal attention has one.
  int64_t window;
  int64_t queryOffset;
  DTensorPerSequence queryOffsets, keyLengths;
  /// The probability of dropping a weight, in [0, 1). Which are dropped follows
  /// from the sizes and `*seed`, which is in the memory of the buffers. So the
  /// backward needs the forward's seed, and shards need different ones.
  double dropout;
  const int64_t *seed;
} DTensorAttention;

/// An import of programs. Returns 0 on success.
int32_t dtensorAttention(void *runtime, const DTensorAttention *attention);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_ATTENTIONABI_H
