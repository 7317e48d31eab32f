//===- LaunchWork.h - The name and the work of a launch ---------*- C++ -*-===//
//
// Describes each kind of launch for the LaunchLog: its name, bytes and FLOPs.
//
// A generated kernel is named after its arithmetic ops, in order, and the type
// of its result: SiLU is "neg_exp_add_div_bf16", and the sums of a matrix's
// columns are "reduce_sum_f32".
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_LAUNCHWORK_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_LAUNCHWORK_H

#include "Codegen/RowNest.h"
#include "Outline/LaunchLog.h"
#include "Outline/Matmul.h"

namespace mlir::dtensor {

/// The word that `op` adds to a kernel's name, such as "mul" for `arith.mulf`.
/// It is empty for casts and index arithmetic.
StringRef getWordForName(Operation *op);

Launch describeNest(const LoopNest &nest, const HostValues &values);

/// The count of bytes assumes that each row stays in registers.
Launch describeRows(const RowNest &rows, const HostValues &values);
/// The bytes that a row kernel moves if its rows do not fit in registers, so
/// that each sweep reads its inputs from memory. The sweeps in `joined` share
/// the pass of the sweep before them.
SizeSum countStreamedBytes(const RowNest &rows, const HostValues &values,
                           ArrayRef<const RowNest::Sweep *> joined);

Launch describeGemm(const Gemm &gemm);

/// For `compute.attention`, its backward or `compute.grouped_matmul`.
Launch describeLibraryOp(Operation *op, const HostValues &values,
                         CodeBuilder &host);

/// For `compute.top_k`, `compute.scan` and the two scatters.
Launch describeRowOp(Operation *op, const HostValues &values);

/// Describes a kernel that is named after `op` and accesses each of its buffers
/// once.
Launch describeByOperands(Operation *op, const HostValues &values);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_LAUNCHWORK_H
