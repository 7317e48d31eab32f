//===- LaunchLog.h - What a run of a program launches -----------*- C++ -*-===//
//
// Outlining can put a `program.launch_info` beside each launch. Whether and how
// often a run reaches it depends on the sizes. So the host code is interpreted
// with the typical sizes, and each one that is reached becomes a remark.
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

private:
  CodeBuilder &host;
  bool isOn = false;
};

/// Interprets `outlined`, and emits the remarks for the function `planned` that
/// it came from. Any value that does not follow from the typical sizes counts
/// as 0. That models the first rank, with aligned buffers, and arguments that
/// are updated in place wherever they may be. Peer memory is taken to be there.
/// Fails if the cost model does not suit the mesh.
LogicalResult emitLaunchRemarks(func::FuncOp outlined, func::FuncOp planned);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_LAUNCHLOG_H
