//===- Elimination.h - The least sum of pairwise costs ----------*- C++ -*-===//
//
// Gives each variable a value so that a sum of costs is least, where each cost
// depends on one variable or on two. The method is variable elimination:
// replace a variable by a table of its best value for each choice of its
// neighbors. That is exact, and fast if few values are live at once, as in a
// model's forward.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_ELIMINATION_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_ELIMINATION_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

#include <vector>

namespace mlir::dtensor {

class PairwiseProblem {
public:
  /// Adds a variable with the cost of each of its values, and returns its
  /// number.
  unsigned addVariable(std::vector<double> costs);
  /// Adds the cost of each pair of values, with those of `second` innermost.
  /// The two variables may be the same.
  void addCosts(unsigned first, unsigned second, std::vector<double> costs);

  /// Returns each variable's value. Where a step would take over `mostWork`
  /// additions, some variables are held at 0. So the answer may not be the
  /// best, but it is never worse than all zeros.
  SmallVector<unsigned> solve(double mostWork) &&;

private:
  struct Table {
    SmallVector<unsigned, 4> variables;
    SmallVector<size_t, 4> strides;
    std::vector<double> costs;
  };
  /// A variable's best value for each choice of its neighbors.
  struct Decision {
    unsigned variable;
    SmallVector<unsigned, 4> neighbors;
    std::vector<unsigned> values;
  };

  void addTable(Table table);
  Decision eliminate(unsigned variable, ArrayRef<unsigned> neighbors);

  SmallVector<unsigned> sizes;
  /// A table that has been used up has no costs.
  std::vector<Table> tables;
  std::vector<SmallVector<unsigned, 4>> tablesOf;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_ELIMINATION_H
