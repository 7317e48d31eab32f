//===- Outliner.h - From a planned function to host code --------*- C++ -*-===//
//
// Replaces the per-rank function, after memory planning, with kernels and a
// function that launches them. Each kind of op has a pattern. This class has
// those that the targets share, and an op with no pattern is scalar code for
// the host.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_OUTLINER_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_OUTLINER_H

#include "Codegen/BodyTranslator.h"
#include "Outline/Constants.h"
#include "Outline/HostBuilder.h"
#include "Outline/LaunchLog.h"
#include "Outline/Measure.h"
#include "Program/Manifest.h"
#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::dtensor {

/// Returns the only public function of `module`. Fails with a message if there
/// is not exactly one, or if it is not per-rank.
FailureOr<func::FuncOp> findProgram(ModuleOp module);

class Outliner : public KernelContext {
public:
  Outliner(func::FuncOp function, StringRef target, StringRef chip);

  /// Makes `pattern` outline each of `OpTs`, in place of an earlier pattern. It
  /// takes the op, and returns nothing or whether it succeeded.
  template <typename... OpTs, typename Pattern>
  void addPattern(Pattern pattern) {
    ((patterns[TypeID::get<OpTs>()] =
          [pattern](Operation *op) -> LogicalResult {
       if constexpr (std::is_void_v<std::invoke_result_t<Pattern, OpTs>>) {
         pattern(cast<OpTs>(op));
         return success();
       } else {
         return pattern(cast<OpTs>(op));
       }
     }),
     ...);
  }

  /// Replaces the contents of the function's module with the outlined program.
  LogicalResult run();

  /// Copies `op`, which has no region, into the host code. It takes its buffers
  /// from `program.view` ops there.
  Operation *keep(Operation *op);

  /// Keeps `start` as a call of NCCL, which is made if `isCalled` is null or
  /// true.
  LogicalResult outlineCollective(collective::StartOpInterface start,
                                  Value isCalled = {});
  /// How many collectives have been outlined so far.
  int64_t countCollectives() const { return collectives; }

  const HostValues &getHostValues() const final { return values; }
  LogicalResult bindBody(kernel::DispatchOp op) { return values.bindBody(op); }

  ModuleOp module;
  HostBuilder host;
  LaunchLog launches;

protected:
  /// Fails with a message if the host cannot run `op`, which is scalar code.
  virtual LogicalResult verifyHostAccess(Operation *op) = 0;
  /// Called at the end of a block, and before a loop or a branch.
  virtual void finishBlock() {}
  /// Called when all ops have been outlined.
  virtual void finishBody() {}
  /// The host's value for whether this run only measures.
  virtual Value buildIsMeasuring() { return host.zero(host.getI1Type()); }

  HostValues values;

private:
  LogicalResult bindArguments();
  void measureExtents();
  /// Whether the program has symbolic sizes, and `index` depends only on those.
  bool isMeasurable(Value index);
  bool addToMeasure(Operation *op);
  LogicalResult outline(Operation *op);

  // These are in ControlFlow.cpp.
  Values getScalars(ValueRange originals) const;
  void bindScalars(ValueRange originals, ValueRange scalars);
  /// Outlines the ops of `planned` before `terminator`, which gets its results.
  LogicalResult outlineBlock(Block &planned, Operation *terminator);
  LogicalResult outlineLoop(scf::WhileOp op);
  LogicalResult outlineBranch(scf::IfOp op);

  LogicalResult bindAllocation(memref::AllocOp alloc);
  LogicalResult bindConstant(Value buffer, Attribute contents, ShapedType type,
                             ValueRange dynamicSizes);
  LogicalResult bindGlobal(memref::GetGlobalOp op);
  void bindCoordinate(collective::CoordinateOp op);
  LogicalResult outlineRelease(memref::DeallocOp op);
  LogicalResult outlineScalar(Operation *op);

  func::FuncOp function;
  DenseMap<TypeID, std::function<LogicalResult(Operation *)>> patterns;
  Manifest manifest;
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
  /// How many stages have begun so far.
  int64_t stage = 0;
  int64_t collectives = 0;
  Constants constants{manifest};
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_OUTLINER_H
