//===- Stages.h - When a program needs its caller's buffers -----*- C++ -*-===//
//
// A backward hands saved values back to its caller as it goes. Each run of
// memref.dealloc ops begins a stage, which the program announces by calling
// dtensorBeginStage. Stages count from 1, and 0 means that there is none.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_STAGES_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_STAGES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

class Stages {
public:
  explicit Stages(func::FuncOp function);

  /// The stage at whose start `buffer`, an argument or a region, is released.
  int64_t getRelease(Value buffer) const;
  /// The stage in which `result` is first needed.
  int64_t getAllocation(Value result) const;
  /// The first stage in which nothing reads or writes `result` any more.
  int64_t getCompletion(Value result) const;

private:
  int64_t getLastUse(Value buffer) const;

  Block &body;
  DenseMap<Operation *, int64_t> stages;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_STAGES_H
