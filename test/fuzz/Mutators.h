//===- Mutators.h - Small random changes to an input ------------*- C++ -*-===//

#ifndef DTENSOR_TEST_FUZZ_MUTATORS_H
#define DTENSOR_TEST_FUZZ_MUTATORS_H

#include "mlir/IR/BuiltinOps.h"

#include <random>

namespace fuzz {

/// The same numbers on every platform, which distributions do not promise.
class Random {
public:
  Random(uint64_t seed, uint64_t index) : engine(seed << 32 ^ index) {}

  size_t below(size_t count) { return engine() % count; }
  bool oneIn(size_t count) { return below(count) == 0; }
  template <typename Range>
  decltype(auto) pick(Range &&choices) {
    return *std::next(std::begin(choices), below(llvm::range_size(choices)));
  }

private:
  std::mt19937_64 engine;
};

/// As in "shard(1, unit = 2)".
std::string makePlacement(Random &random);

/// Changes MLIR or JSON by its tokens. Most changes apply to all of a token's
/// occurrences, which often keeps the text valid.
std::string mutateText(llvm::StringRef text, Random &random);

/// Changes ops, their operands or their attributes, and keeps types in step.
void mutateGraph(mlir::ModuleOp module, Random &random);

} // namespace fuzz

#endif // DTENSOR_TEST_FUZZ_MUTATORS_H
