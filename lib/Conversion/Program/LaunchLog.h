//===- LaunchLog.h - What a run of a program launches -----------*- C++ -*-===//
//
// The emitter notes each launch at the place in the host code where it emits
// it. Whether and how often a run gets there depends on the sizes, so the log
// then steps through that code with the typical sizes, and makes a remark of
// each launch that it passes.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_LAUNCHLOG_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_LAUNCHLOG_H

#include "Program/CodeBuilder.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

/// Terms to be added up. They become code only if a log needs their total.
using SizeSum = SmallVector<Size, 4>;

/// A launch, as in the remark "dtensor-launch" of docs/explain.md.
struct Launch {
  /// "kernel", "copy", "matmul", "attention" or "collective".
  StringRef kind;
  std::string name;
  /// The type that it computes on; null if it has no buffer.
  Type element;
  SizeSum bytes, flops;
  /// Further keys of the remark, from which its time can be estimated.
  SmallVector<std::pair<StringRef, SizeSum>, 0> details = {};
};

class LaunchLog {
public:
  explicit LaunchLog(CodeBuilder &host) : host(host) {}

  /// Until then, the log ignores launches and adds nothing to the host code.
  void enable() { isOn = true; }
  bool isEnabled() const { return isOn; }

  /// Notes that the host makes `launch` where its code now ends, if `condition`
  /// is null or true.
  void add(const Launch &launch, Value condition = {});

  /// Gives `value`, of the host, that value in the run that is followed.
  void assume(Value value, int64_t typical);

  /// Follows a run of the host code so far, which was emitted for `function`.
  /// Whatever does not follow from the assumed values counts as 0. So this is
  /// the first rank, every call succeeds, buffers are aligned, and an argument
  /// that may be updated in place is.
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
  /// The block that the run enters after `block`, or null.
  Block *advance(Block *block);
  void emitRemark(const Entry &entry, func::FuncOp function) const;

  CodeBuilder &host;
  bool isOn = false;
  DenseMap<Block *, SmallVector<Entry, 0>> entries;
  DenseMap<Value, Attribute> values;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_LAUNCHLOG_H
