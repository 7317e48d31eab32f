//===- Matmul.cpp - Finding a GEMM in a loop nest -------------------------===//

#include "Outline/Matmul.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Below this many multiplications for each matrix, a generated kernel is
/// faster than a library call.
static constexpr double minWork = 256;

/// The positions of the operands among a loop's strides.
static constexpr size_t c = 0, a = 1, b = 2;

/// Describes `operand` as a matrix indexed by the loops `rows` and `columns`.
/// Returns nullopt unless one of them has a stride of 1 or runs only once.
static std::optional<Matrices> getMatrices(size_t operand, const Loop &rows,
                                           const Loop &columns) {
  Size row = rows.strides[operand], column = columns.strides[operand];
  if (columns.extent == 1)
    column = 1;
  if (rows.extent == 1)
    row = column == 1 ? columns.extent : 1;
  if (row != 1 && column != 1)
    return std::nullopt;
  return Matrices{nullptr, 0, row, column};
}

/// Chooses the m, n and k among `loops` that give the largest GEMM. The first
/// `numParallel` loops are the parallel ones.
static std::optional<Matmul> findLargest(ArrayRef<Loop> loops,
                                         size_t numParallel) {
  const Loop once{1, {0, 0, 0}};
  SmallVector<const Loop *> ms{&once}, ns{&once}, ks;
  for (auto [index, loop] : llvm::enumerate(loops)) {
    bool movesA = loop.strides[a] != 0, movesB = loop.strides[b] != 0;
    if (index >= numParallel && movesA && movesB)
      ks.push_back(&loop);
    else if (index < numParallel && movesA != movesB)
      (movesA ? ms : ns).push_back(&loop);
  }

  std::optional<Matmul> best;
  double bestWork = minWork;
  auto consider = [&](const Loop *m, const Loop *n, const Loop *k) {
    double work = (m->extent * n->extent * k->extent).estimate();
    auto left = getMatrices(a, *m, *k), right = getMatrices(b, *k, *n);
    auto result = getMatrices(c, *m, *n);
    if (m == n || work < bestWork || !left || !right || !result ||
        result->columnStride != 1)
      return;
    bestWork = work;
    best.emplace();
    best->gemm = {{},        {},        true,  1,      m->extent,
                  n->extent, k->extent, *left, *right, *result};
    for (const Loop &loop : loops)
      if (!llvm::is_contained({m, n, k}, &loop))
        best->outerLoops.push_back(loop);
  };
  for (const Loop *m : ms)
    for (const Loop *n : ns)
      for (const Loop *k : ks)
        consider(m, n, k);
  return best;
}

/// Makes the longest parallel outer loop the batch dimension of the GEMM.
static void chooseBatch(Matmul &matmul) {
  SmallVectorImpl<Loop> &loops = matmul.outerLoops;
  Loop *batch = nullptr;
  for (Loop &loop : loops)
    if (loop.strides[c] != 0 &&
        (!batch || loop.extent.estimate() >= batch->extent.estimate()))
      batch = &loop;
  if (!batch)
    return;
  matmul.gemm.batch = batch->extent;
  matmul.gemm.a.batchStride = batch->strides[a];
  matmul.gemm.b.batchStride = batch->strides[b];
  matmul.gemm.c.batchStride = batch->strides[c];
  loops.erase(batch);
}

std::optional<Matmul> Matmul::match(const LoopNest &nest) {
  auto loops =
      llvm::to_vector(llvm::concat<const Loop>(nest.parallel, nest.carried));
  auto operands = nest.accesses;
  // Either input may be the left operand. Of two GEMMs of equal size, take the
  // one with fewer rows, as libraries have fast paths for a single row.
  auto rank = [](const Gemm &gemm) {
    return std::pair((gemm.m * gemm.n * gemm.k).estimate(), -gemm.m.estimate());
  };
  std::optional<Matmul> matmul = findLargest(loops, nest.parallel.size());
  for (Loop &loop : loops)
    std::swap(loop.strides[a], loop.strides[b]);
  if (auto swapped = findLargest(loops, nest.parallel.size());
      swapped && (!matmul || rank(swapped->gemm) > rank(matmul->gemm))) {
    matmul = swapped;
    std::swap(operands[a], operands[b]);
  }
  if (!matmul)
    return std::nullopt;

  chooseBatch(*matmul);
  matmul->reducesAtOnce = nest.carried.size() == 1;
  Gemm &gemm = matmul->gemm;
  gemm.inputType = operands[a].value.getType();
  gemm.resultType = operands[c].value.getType();
  gemm.a.pointer = operands[a].pointer;
  gemm.b.pointer = operands[b].pointer;
  gemm.c.pointer = operands[c].pointer;
  return matmul;
}

Gemm Matmul::at(CodeBuilder &builder, const Position &position) const {
  Gemm moved = gemm;
  moved.a.pointer =
      builder.address(gemm.a.pointer, gemm.inputType, position[a]);
  moved.b.pointer =
      builder.address(gemm.b.pointer, gemm.inputType, position[b]);
  moved.c.pointer =
      builder.address(gemm.c.pointer, gemm.resultType, position[c]);
  return moved;
}
