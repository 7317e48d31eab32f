//===- Excerpt.h - A forward with its repeats left out ----------*- C++ -*-===//
//
// The search for a plan works on a small copy of the graph. It has no backward,
// whose cost follows from the forward's layouts. Of each run of numbered layers
// that are alike, it has only the first and the last:
//
//   graph     embed  layers.0  layers.1 ... layers.31  head
//   excerpt   embed  layers.0 (counts 31 times)  layers.31  head
//
// So the excerpt still shows what it costs to pass from one layer to the next.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_EXCERPT_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_EXCERPT_H

#include "Plan/ModuleTree.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/BitVector.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::dtensor {

struct Excerpt {
  /// `graph` must be the only global graph of its module.
  static FailureOr<Excerpt> create(func::FuncOp graph);

  /// `path`, with each repeated layer replaced by the first that is like it.
  std::string getFirstPath(StringRef path) const;
  /// How many ops of the graph `op` stands for. It must be from a copy of the
  /// excerpt whose boundaries have been inserted.
  double getRepeats(Operation *op) const;
  /// Whether an activation checkpoint runs such an `op` again.
  bool isRecomputed(Operation *op) const;
  /// Removes the source positions, which only slow copies down.
  void forgetPositions();

  struct Argument {
    /// How many arguments of the graph it stands for.
    double repeats = 1;
    bool isTrained = false;
  };

  OwningOpRef<ModuleOp> module;
  ModuleTree modules;
  SmallVector<Argument> arguments;
  bool hasBackward = false;
  /// The results that a training step leaves unread: all but its loss and
  /// its state.
  BitVector unread;
  /// The number of ops, by which the search measures its effort.
  size_t numOps = 0;
  /// For each repeated layer but the first, the path of the first.
  llvm::StringMap<std::string> firsts;
  llvm::StringMap<double> repeats;
  llvm::StringSet<> recomputed;
};

/// The first global graph of `module`, or null.
func::FuncOp getGraph(ModuleOp module);

/// Whether `name`, a part of a module's path, is a position in a list.
bool isNumber(StringRef name);

/// The paths of `argument` if it is a parameter.
SmallVector<StringRef> getParameterPaths(Value argument);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_EXCERPT_H
