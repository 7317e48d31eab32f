//===- LaunchLog.h - What a run of a program launches -----------*- C++ -*-===//
//
// The emitter records each launch at its position in the host code. Whether and
// how often a run reaches that position depends on the sizes. So the log
// interprets the host code with the typical sizes, and emits a remark for each
// launch that it reaches.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_LAUNCHLOG_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_LAUNCHLOG_H

#include "Codegen/CodeBuilder.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

/// The terms of a sum. Code to add them is emitted only if a log is enabled.
using SizeSum = SmallVector<Size, 4>;

/// What the remark "dtensor-launch" says about one launch.
struct Launch {
  /// "kernel", "copy", "matmul", "attention" or "collective".
  StringRef kind;
  std::string name;
  /// The element type that it computes on; null if it has no buffer.
  Type element;
  SizeSum bytes, flops;
  /// Further keys of the remark, from which its time can be estimated.
  SmallVector<std::pair<StringRef, SizeSum>, 0> details = {};
};

class LaunchLog {
public:
  explicit LaunchLog(CodeBuilder &host) : host(host) {}

  /// Until this is called, the log ignores launches and adds no host code.
  void enable() { isOn = true; }
  bool isEnabled() const { return isOn; }

  /// Records `launch` at the host's current insertion point. It happens if
  /// `condition` is null or true.
  void add(const Launch &launch, Value condition = {});

  /// Makes the host's `value` equal `typical` in the interpreted run.
  void assume(Value value, int64_t typical);

  /// Interprets the host code that has been emitted for `function`. Any value
  /// that does not follow from the assumed ones counts as 0. That models the
  /// first rank, with successful calls, aligned buffers, and arguments that are
  /// updated in place wherever they may be.
  void emitRemarks(func::FuncOp function);

private:
  struct Entry {
    Location loc;
    StringRef kind;
    std::string name;
    Type element;
    Value condition;
    SmallVector<std::pair<StringRef, Value>> counts;
  };

  Attribute lookup(Value value) const;
  int64_t getInteger(Value value) const;
  void evaluate(Operation *op);
  /// Takes the branch that ends `block`. Returns its successor, or null.
  Block *advance(Block *block);
  void emitRemark(const Entry &entry, func::FuncOp function) const;

  CodeBuilder &host;
  bool isOn = false;
  DenseMap<Block *, SmallVector<Entry, 0>> entries;
  DenseMap<Value, Attribute> values;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_LAUNCHLOG_H
