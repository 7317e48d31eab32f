//===- FusedMatmul.cpp - A matmul and its epilogue as one call ------------===//

#include "Outline/FusedMatmul.h"

#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Builds the loop nest of `matmul`, with `operands` as its result, its two
/// inputs and its bias.
static std::optional<LoopNest> getNest(linalg::GenericOp matmul,
                                       ArrayRef<OpOperand *> operands,
                                       const HostValues &values,
                                       CodeBuilder &host) {
  LoopNest nest;
  SmallVector<Loop> loops = getLoops(matmul, values);
  for (OpOperand *operand : operands) {
    AffineMap map = cast<linalg::GenericOp>(operand->getOwner())
                        .getMatchingIndexingMap(operand);
    if (!map.dropZeroResults().isProjectedPermutation())
      return std::nullopt;
    nest.accesses.push_back(*addAccess(loops, *operand, values, host));
  }
  for (const Loop &loop : loops)
    loop.strides.front() == 0 ? nest.carried.push_back(loop)
                              : nest.parallel.push_back(loop);
  sortAndMerge(nest.parallel);
  mergeNeighbours(nest.carried);
  return nest;
}

/// Whether the bias, the last access of `nest`, is indexed by the column alone.
static bool biasFits(const LoopNest &nest, const Gemm &gemm) {
  return llvm::all_of(nest.parallel, [&](const Loop &loop) {
    return loop.strides.back() == 0 ||
           (loop.strides.back() == 1 && loop.strides.front() == 1 &&
            loop.extent == gemm.n);
  });
}

std::optional<FusedMatmul>
FusedMatmul::match(ArrayRef<linalg::GenericOp> sweeps, const HostValues &values,
                   CodeBuilder &host) {
  if (sweeps.size() != 3)
    return std::nullopt;
  linalg::GenericOp fill = sweeps[0], matmul = sweeps[1], user = sweeps[2];
  Value initial = getFillValue(fill);
  if (!initial || !matchPattern(initial, m_AnyZeroFloat()) || !isMatmul(matmul))
    return std::nullopt;
  Value sums = matmul.getOutputs().front();
  std::optional<Epilogue> epilogue = Epilogue::match(matmul, user);
  if (!epilogue || fill.getOutputs().front() != sums || !sums.hasNUses(3))
    return std::nullopt;

  auto matchWith = [&](OpOperand *result,
                       OpOperand *bias) -> std::optional<FusedMatmul> {
    SmallVector<OpOperand *> operands = matmul.getDpsInputOperands();
    operands.insert(operands.begin(), result);
    if (bias)
      operands.push_back(bias);
    std::optional<LoopNest> nest = getNest(matmul, operands, values, host);
    auto found = nest ? Matmul::match(*nest) : std::nullopt;
    if (!found || !found->reducesAtOnce ||
        (bias && !biasFits(*nest, found->gemm)))
      return std::nullopt;
    found->gemm.accumulate = false;
    return FusedMatmul{*found, bias ? nest->accesses.back().pointer : nullptr,
                       epilogue->activation};
  };
  auto fused = matchWith(user.getDpsInitOperand(0), epilogue->bias);
  auto alone = matchWith(matmul.getDpsInitOperand(0), nullptr);
  if (fused && alone &&
      countIterations(fused->matmul.outerLoops).estimate() >
          countIterations(alone->matmul.outerLoops).estimate())
    return std::nullopt;
  return fused;
}
