//===- HeadGradients.h - A backward that needs no saved logits --*- C++ -*-===//
//
// A head's backward reads the logits, which the forward must not keep. There
// are two ways around that. If the gradient that arrives is one number, the
// forward computes the head's gradients as if it were 1, and the backward only
// scales them. Otherwise the backward computes the logits again, which takes a
// fourth matmul.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_LOSS_HEADGRADIENTS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_LOSS_HEADGRADIENTS_H

#include "Graph.h"
#include "Loss/Head.h"

namespace mlir::dtensor {

/// Rewrites the joint graph in one of the two ways. It leaves dead ops behind.
void avoidSavingLogits(func::FuncOp joint, JointSignature signature,
                       const Head &head, Shapes &shapes);

/// Clones the ops of `head` that compute the wide tensors among the operands
/// `uses`, and makes those uses read the clones.
void cloneWideInputs(ArrayRef<OpOperand *> uses, const Head &head);

/// A tensor that has the type and the shape of `like`, and is all `value`.
Value buildFilledLike(OpBuilder &builder, Value like, double value,
                      Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_LOSS_HEADGRADIENTS_H
