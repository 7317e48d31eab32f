//===- Elimination.cpp - The least sum of pairwise costs ------------------===//

#include "AutoPlan/Elimination.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

#include <set>

using namespace mlir;
using namespace mlir::dtensor;

void PairwiseProblem::addTable(Table table) {
  for (unsigned variable : table.variables)
    tablesOf[variable].push_back(tables.size());
  tables.push_back(std::move(table));
}

unsigned PairwiseProblem::addVariable(std::vector<double> costs) {
  unsigned variable = sizes.size();
  sizes.push_back(costs.size());
  tablesOf.emplace_back();
  addTable({{variable}, {1}, std::move(costs)});
  return variable;
}

void PairwiseProblem::addCosts(unsigned first, unsigned second,
                               std::vector<double> costs) {
  if (first == second)
    addTable({{first}, {size_t{sizes[first]} + 1}, std::move(costs)});
  else
    addTable({{first, second}, {sizes[second], 1}, std::move(costs)});
}

/// Replaces the tables of `variable` by one over its `neighbors`. Any other
/// variable of those tables is 0.
PairwiseProblem::Decision
PairwiseProblem::eliminate(unsigned variable, ArrayRef<unsigned> neighbors) {
  Table merged = {llvm::to_vector<4>(neighbors), {}, {}};
  size_t count = 1;
  for (unsigned neighbor : neighbors) {
    merged.strides.push_back(count);
    count *= sizes[neighbor];
  }
  size_t size = sizes[variable];
  std::vector<double> sums(count * size);
  for (unsigned index : tablesOf[variable]) {
    std::vector<double> costs = std::exchange(tables[index].costs, {});
    if (costs.empty())
      continue;
    auto getStride = [&table = tables[index]](unsigned of) -> size_t {
      const unsigned *found = llvm::find(table.variables, of);
      return found == table.variables.end()
                 ? 0
                 : table.strides[found - table.variables.begin()];
    };
    std::vector<size_t> offsets = {0};
    for (unsigned neighbor : neighbors) {
      size_t before = offsets.size(), stride = getStride(neighbor);
      for (size_t i : llvm::seq(before * (sizes[neighbor] - 1)))
        offsets.push_back(offsets[i] + stride);
    }
    size_t stride = getStride(variable);
    for (auto [row, offset] : llvm::enumerate(offsets))
      for (size_t value : llvm::seq(size))
        sums[row * size + value] += costs[offset + value * stride];
  }

  Decision decision = {variable, merged.variables, {}};
  for (size_t row : llvm::seq(count)) {
    ArrayRef<double> options = ArrayRef(sums).slice(row * size, size);
    const double *least = llvm::min_element(options);
    merged.costs.push_back(*least);
    decision.values.push_back(least - options.begin());
  }
  addTable(std::move(merged));
  return decision;
}

SmallVector<unsigned> PairwiseProblem::solve(double mostWork) && {
  std::vector<std::set<unsigned>> neighbors(sizes.size());
  for (const Table &table : tables)
    for (unsigned a : table.variables)
      for (unsigned b : table.variables)
        if (a != b && sizes[a] > 1 && sizes[b] > 1)
          neighbors[a].insert(b);

  // The variable whose elimination makes the smallest table goes first.
  std::set<std::pair<double, unsigned>> queue;
  SmallVector<double> rows(sizes.size());
  auto enqueue = [&](unsigned variable) {
    queue.erase({rows[variable], variable});
    rows[variable] = 1;
    for (unsigned neighbor : neighbors[variable])
      rows[variable] *= sizes[neighbor];
    queue.emplace(rows[variable], variable);
  };
  for (unsigned variable : llvm::seq<unsigned>(sizes.size()))
    if (sizes[variable] > 1)
      enqueue(variable);

  std::vector<Decision> decisions;
  while (!queue.empty()) {
    unsigned variable = queue.begin()->second;
    bool isHeld = !neighbors[variable].empty() &&
                  rows[variable] * sizes[variable] > mostWork;
    if (isHeld)
      variable =
          *llvm::max_element(neighbors[variable], [&](unsigned a, unsigned b) {
            return neighbors[a].size() < neighbors[b].size();
          });
    queue.erase({rows[variable], variable});
    SmallVector<unsigned> around = llvm::to_vector(neighbors[variable]);
    if (!isHeld)
      decisions.push_back(eliminate(variable, around));
    for (unsigned neighbor : around) {
      if (!isHeld)
        neighbors[neighbor].insert(around.begin(), around.end());
      neighbors[neighbor].erase(neighbor);
      neighbors[neighbor].erase(variable);
      enqueue(neighbor);
    }
  }

  SmallVector<unsigned> values(sizes.size());
  for (const Decision &decision : llvm::reverse(decisions)) {
    size_t row = 0;
    for (unsigned neighbor : llvm::reverse(decision.neighbors))
      row = row * sizes[neighbor] + values[neighbor];
    values[decision.variable] = decision.values[row];
  }
  return values;
}
