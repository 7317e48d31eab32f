//===- HostBuilder.h - The host code of an outlined program -----*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_HOSTBUILDER_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_HOSTBUILDER_H

#include "Codegen/LibraryOperands.h"
#include "Codegen/LoopNest.h"
#include "dtensor/Dialect/Kernel/Transforms/Epilogue.h"
#include "dtensor/Dialect/Program/IR/Program.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

class HostBuilder : public CodeBuilder {
public:
  /// Adds an empty `@dtensor_main` to the module of `planned`, and starts in
  /// it.
  explicit HostBuilder(func::FuncOp planned);
  func::FuncOp getFunction() const { return function; }

  /// The address of DTENSOR_MIN_BLAS_WORKSPACE bytes on the GPU, which keep
  /// their contents until the next library call.
  Value getScratch() { return program::ScratchOp::create(*this); }
  /// The number that stands for `check` when it fails. It is not a constant, so
  /// kernels that differ only in their sites can be shared.
  Value getSite(Operation *check, StringRef message);
  /// Makes a memref of `type` from `view`.
  Value makeMemRef(const View &view, Type type);

  /// `bias` is null or has an element for each column.
  program::MatmulOp matmul(const Gemm &gemm, Value bias = {},
                           Activation activation = Activation::None);
  /// Moves independent `matmuls` of the current block into one call.
  void group(ArrayRef<program::MatmulOp> matmuls);

  /// Emits code that records `check` as failed if `hasFailed`, unless an
  /// earlier check has failed. `builder` is this one, or that of a CPU kernel.
  void recordFailureIf(CodeBuilder &builder, Value hasFailed, Operation *check,
                       StringRef message);

  void forEach(ArrayRef<Loop> loops, const Position &start,
               function_ref<void(const Position &)> body);
  void onlyIf(Value condition, function_ref<void()> body) {
    when(condition, body);
  }

private:
  /// Splits `sizes` into the operands and the attribute of a mixed list.
  std::pair<Values, SmallVector<int64_t>> split(ArrayRef<Size> sizes);

  func::FuncOp function;
  DenseMap<Operation *, Value> sites;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_HOSTBUILDER_H
