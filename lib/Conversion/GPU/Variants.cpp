//===- Variants.cpp - Fast and general variants of a kernel ---------------===//

#include "GPU/Variants.h"

#include "dtensor/Support/ElementBytes.h"

using namespace mlir;
using namespace mlir::dtensor;

/// The largest count for 32-bit indices. It leaves room for rounding a count
/// up, and for the last step of a loop.
static constexpr int64_t narrowLimit = 1 << 30;
/// With fewer iterations than this, the launch dominates and vectors do not
/// help.
static constexpr double minVectorWork = 1024;
/// Limits on the vector width, since each lane needs its own copy of the body
/// and its own registers.
static constexpr int64_t maxLanes = 8, maxOpsInLanes = 512;

KernelVariants KernelVariants::withoutVectors(ArrayRef<Size> counts) {
  KernelVariants variants;
  variants.general.has32BitIndices =
      llvm::all_of(counts, [](const Size &count) {
        return count.getConstant().value_or(narrowLimit) < narrowLimit;
      });
  return variants;
}

KernelVariants KernelVariants::choose(CodeBuilder &host, const LoopNest &nest,
                                      const Loop &loop, size_t numOps,
                                      bool allowsTail) {
  Size counts[] = {countIterations(nest.parallel),
                   countIterations(nest.carried)};
  KernelVariants variants = withoutVectors(counts);
  if (nest.threads)
    variants.general.maxThreads = nest.threads;

  // Collect the accesses that can be vectors, and the sizes that must then be
  // multiples of the vector width.
  SmallVector<std::pair<Value, int64_t>> pointers;
  SmallVector<Size> multiples;
  if (!allowsTail)
    multiples.push_back(loop.extent);
  for (auto [index, access] : llvm::enumerate(nest.accesses)) {
    if (!access.pointer || loop.strides[index] != 1)
      continue;
    pointers.emplace_back(access.pointer,
                          getElementBytes(access.value.getType()));
    for (const Loop &other :
         llvm::concat<const Loop>(nest.parallel, nest.carried))
      if (&other != &loop &&
          !llvm::is_contained(multiples, other.strides[index]))
        multiples.push_back(other.strides[index]);
  }
  if (pointers.empty() || static_cast<double>(guess(counts[0])) *
                                  static_cast<double>(guess(counts[1])) <
                              minVectorWork)
    return variants;

  // Take enough lanes for the narrowest element to fill a 16-byte access,
  // unless the widest would then need more than two.
  auto sizes = llvm::make_second_range(pointers);
  int64_t lanes = std::min({nest.lanes ? nest.lanes : maxLanes,
                            vectorBytes / *llvm::min_element(sizes),
                            2 * vectorBytes / *llvm::max_element(sizes)});
  auto divides = [&](const Size &size) {
    return size.getConstant().value_or(0) % lanes == 0;
  };
  while (lanes > 1 && (!llvm::all_of(multiples, divides) ||
                       lanes * static_cast<int64_t>(numOps) > maxOpsInLanes))
    lanes /= 2;
  if (lanes == 1)
    return variants;

  Value remainders = host.i64(0);
  auto requireMultiple = [&](Value value, int64_t of) {
    remainders = host.either(remainders, host.both(value, host.i64(of - 1)));
  };
  for (const Size &size : multiples)
    requireMultiple(host.i64(size), lanes);
  for (auto [pointer, bytes] : pointers)
    requireMultiple(LLVM::PtrToIntOp::create(host, host.getI64Type(), pointer),
                    std::min(lanes * bytes, vectorBytes));
  variants.isFast = host.equal(remainders, host.i64(0));
  variants.fast = {lanes,
                   llvm::all_of(counts,
                                [](const Size &count) {
                                  return count.getConstant().value_or(0) <
                                         narrowLimit;
                                }),
                   variants.general.maxThreads};
  if (variants.fast.has32BitIndices)
    for (const Size &count : counts)
      variants.isFast = host.both(
          variants.isFast, host.less(host.i64(count), host.i64(narrowLimit)));
  return variants;
}
