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
    if (!map.dropZeroResults().isProjectedPermutation() ||
        !values.getView(operand->get()).pointer)
      return std::nullopt;
    nest.accesses.push_back(*addAccess(loops, *operand, map, values, host));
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
  if (sweeps.size() != 2 || !isMultiplyAdd(sweeps[0]))
    return std::nullopt;
  linalg::GenericOp matmul = sweeps[0], user = sweeps[1];
  OpOperand *init = matmul.getDpsInitOperand(0);
  linalg::GenericOp fill = getInitFill(*init);
  std::optional<Epilogue> epilogue = Epilogue::match(matmul, user);
  if (!epilogue || !fill ||
      !matchPattern(getFillValue(fill), m_AnyZeroFloat()) ||
      values.getView(init->get()).pointer || !matmul->hasOneUse() ||
      user.getNumLoops() > matmul.getNumLoops() ||
      user.getMatchingIndexingMap(&*matmul->use_begin()).getResults() !=
          matmul.getMatchingIndexingMap(init).getResults())
    return std::nullopt;

  SmallVector<OpOperand *> operands = matmul.getDpsInputOperands();
  operands.insert(operands.begin(), user.getDpsInitOperand(0));
  if (epilogue->bias)
    operands.push_back(epilogue->bias);
  std::optional<LoopNest> nest = getNest(matmul, operands, values, host);
  auto found = nest ? Matmul::match(*nest) : std::nullopt;
  if (!found || !found->reducesAtOnce ||
      (epilogue->bias && !biasFits(*nest, found->gemm)))
    return std::nullopt;
  found->gemm.accumulate = epilogue->accumulates;
  return FusedMatmul{*found,
                     epilogue->bias ? nest->accesses.back().pointer : nullptr,
                     epilogue->activation};
}
