//===- AttentionABI.h - How a program asks for attention ----------*- C -*-===//
//
// `compute.attention` and `compute.attention_backward` as a call. In a CPU
// program the runtime's own kernel answers it. In a GPU program it goes to a
// handler that the program's caller sets, such as a fused kernel of PyTorch's.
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

/// Shapes and element types are those of the ops. Any size may be 0.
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
} DTensorAttention;

/// An import of programs. Returns 0 on success.
int32_t dtensorAttention(void *runtime, const DTensorAttention *attention);

/// Puts the work on the stream of the run, and returns 0 on success.
typedef int32_t (*DTensorAttentionHandler)(void *userData,
                                           const DTensorAttention *attention);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_ATTENTIONABI_H
