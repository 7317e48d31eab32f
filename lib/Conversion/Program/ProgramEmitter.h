//===- ProgramEmitter.h - From a planned function to a program --*- C++ -*-===//
//
// Walks the per-rank function once, after memory planning, and emits the
// program that ProgramABI.h describes. A target's subclass says how to launch a
// kernel, multiply matrices and synchronize with a collective; everything else
// is shared.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_PROGRAMEMITTER_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_PROGRAMEMITTER_H

#include "Codegen/BodyTranslator.h"
#include "Outline/HostBuilder.h"
#include "Outline/KernelTable.h"
#include "Outline/LaunchLog.h"
#include "Outline/Matmul.h"
#include "Program/Measure.h"
#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

/// Returns the only public function of `module`. Fails with a message if there
/// is not exactly one, or if it is not per-rank.
FailureOr<func::FuncOp> findProgram(ModuleOp module);

class ProgramEmitter : public KernelContext {
public:
  ProgramEmitter(func::FuncOp function, StringRef target, StringRef chip);

  /// Replaces the contents of the function's module with the program.
  LogicalResult run();

  /// Makes `run` also emit a remark for each launch.
  void listLaunches() { launches.enable(); }

  const HostValues &getHostValues() const final { return values; }

protected:
  using PointBody = function_ref<void(CodeBuilder &, const Position &)>;

  virtual void emitNest(const LoopNest &nest) = 0;
  /// Runs `body` for each of the `rows` of `op`, in any order.
  virtual void emitRowByRow(Operation *op, ArrayRef<Loop> rows,
                            PointBody body) = 0;
  /// By default, calls `emitGemm` at each position of the outer loops.
  virtual void emitMatmul(const Matmul &matmul);
  virtual void emitGemm(const Gemm &gemm) = 0;
  /// Whether `emitGemm` stores zeros if a dynamic `k` is 0 at run time.
  virtual bool handlesEmptyReduction() const = 0;
  /// Calls `enqueue` with the stream for the collective.
  virtual LogicalResult
  emitStart(collective::StartOpInterface start,
            function_ref<LogicalResult(Value stream)> enqueue) = 0;
  virtual void emitWait(collective::WaitOp wait) = 0;
  /// Fails with a message if the host cannot run `op`, which is scalar code.
  virtual LogicalResult verifyHostAccess(Operation *op) = 0;
  /// Emits a compute op that each target hands to a library in its own way.
  virtual LogicalResult emitLibraryOp(Operation *op) = 0;
  /// Emits `op`, which is not a generic, if the target has special code for it.
  /// Otherwise returns nullopt.
  virtual std::optional<LogicalResult> emitOwnCode(Operation *op) = 0;

  LogicalResult emitGeneric(linalg::GenericOp op);
  /// Emits each of `generics` as its own kernel, and then any pending fills.
  LogicalResult emitOneByOne(ArrayRef<linalg::GenericOp> generics);
  /// Emits the fills in `pendingFills` as kernels of their own.
  LogicalResult flushFills();

  ModuleOp module;
  Manifest manifest;
  HostBuilder host;
  KernelTable kernels;
  LaunchLog launches;

private:
  LogicalResult bindArguments();
  void measureExtents();
  /// Whether the program has symbolic sizes, and `index` depends only on those.
  bool isMeasurable(Value index);
  bool addToMeasure(Operation *op);
  LogicalResult bindAllocation(memref::AllocOp alloc);
  LogicalResult bindConstant(memref::GetGlobalOp op);
  LogicalResult emit(Operation *op);
  /// If the last pending fill initializes `output` of the reduction `op`, and
  /// `op` writes all of that buffer, returns the fill's value. Otherwise null.
  Value peekFill(linalg::GenericOp op, size_t output);
  LogicalResult emitCollective(collective::StartOpInterface start);
  LogicalResult emitFallback(compute::FallbackOp op);
  LogicalResult emitRelease(memref::DeallocOp op);
  /// Emits `copy` under a runtime check that skips it if the caller passed one
  /// buffer for both the argument and its new value.
  LogicalResult emitCopyIfApart(linalg::GenericOp copy);
  LogicalResult emitScalar(Operation *op);

  func::FuncOp function;
  HostValues values;
  Shapes shapes;
  BufferBounds bounds;
  Measures measures;
  /// Index arithmetic that has been emitted, by its op and its operands.
  DenseMap<std::tuple<OperationName, Value, Value>, Value> indices;
  /// Index constants that have been emitted, by value, and coordinates, by
  /// axis.
  DenseMap<Attribute, Value> indexOperands;
  SymbolTableCollection symbols;
  /// For each allocation that is a result, its position among the buffers.
  DenseMap<Operation *, int64_t> resultBuffers;
  bool hasWorkspace = false;
  /// How many times the program has called dtensorBeginStage so far.
  int64_t stage = 0;
  std::string constants;
  /// Fills that are deferred, in program order, because the next op may be able
  /// to start from their value and make them unnecessary.
  SmallVector<linalg::GenericOp> pendingFills;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_PROGRAMEMITTER_H
