//===- SkinnyShape.cpp - What the host knows of a skinny kernel -----------===//

#include "GPU/Skinny/SkinnyShape.h"

#include "GPU/Skinny/AlignmentCheck.h"
#include "Outline/LaunchWork.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Support/ElementBytes.h"

using namespace mlir;
using namespace mlir::dtensor;
using Element = SkinnyPlan::Element;
using WeightAccess = WeightRows::Access;

static const View &getActivations(const SkinnyPlan &plan,
                                  const HostValues &values) {
  return values.getView(plan.matmuls.front().activations->get());
}

SkinnyShape::SkinnyShape(const SkinnyPlan &plan, const HostValues &values,
                         CodeBuilder &host)
    : plan(plan), values(values), element(getActivations(plan, values).element),
      tokens(plan.matmuls.front().tokenDims,
             getActivations(plan, values).sizes),
      depth(plan.matmuls.front().depthDims,
            getActivations(plan, values).sizes) {
  Value end = host.i64(0);
  for (const SkinnyPlan::Part &part : plan.parts) {
    end = host.add(end, host.ceilDiv(host.i64(getColumns(part).getCount()),
                                     host.i64(getTileWidth(part))));
    tileEnds.push_back(end);
  }
  if (plan.isGrouped()) {
    groups = values.getView(plan.matmuls.front().bounds->get()).sizes.front();
    usedGroups = Size(host.min(host.i64(groups), host.i64(tokens.getCount())));
  }
  chooseVariants(host);
}

SmallVector<Size> SkinnyShape::getExtents(Value result) const {
  return llvm::map_to_vector(
      getLoops(result.getDefiningOp<linalg::GenericOp>(), values),
      [](const Loop &loop) { return loop.extent; });
}

Axis SkinnyShape::getColumns(const SkinnyPlan::Part &part) const {
  const SkinnyPlan::Store &store = part.stores.front();
  Axis ofStore(store.columnDims, getSizes(store));
  return {llvm::to_vector<4>(llvm::seq<unsigned>(ofStore.dims.size())),
          ofStore.extents};
}

const View &SkinnyShape::getWeights(const SkinnyPlan::Read &read) const {
  return values.getView(plan.matmuls[read.matmul].weights->get());
}

SmallVector<AffineExpr>
SkinnyShape::getWeightIndices(const SkinnyPlan::Read &read) const {
  const SkinnyMatmul &matmul = plan.matmuls[read.matmul];
  MLIRContext *context = element.getContext();
  SmallVector<AffineExpr> loops(matmul.extents.size(),
                                getAffineConstantExpr(0, context));
  for (auto [loop, index] :
       llvm::zip_equal(matmul.columnLoops, read.row.getResults()))
    loops[loop] = index;
  for (auto [number, loop] : llvm::enumerate(matmul.depthLoops))
    loops[loop] = getAffineDimExpr(read.row.getNumDims() + number, context);
  if (matmul.bounds)
    loops[SkinnyMatmul::groupLoop] = getAffineDimExpr(
        read.row.getNumDims() + matmul.depthLoops.size(), context);
  return llvm::map_to_vector(
      matmul.weightsMap.getResults(),
      [&](AffineExpr index) { return index.replaceDims(loops); });
}

/// Calls `body` for each load and gather that `element` depends on.
static void forEachLoad(const Element *element,
                        function_ref<void(const Element &)> body) {
  SetVector<const Element *> found;
  found.insert(element);
  for (size_t done = 0; done < found.size(); ++done) {
    if (const Element *next = found[done]) {
      found.insert_range(next->inputs);
      found.insert_range(next->gathers);
      if (next->kind == Element::Kind::Load ||
          next->kind == Element::Kind::Gathered)
        body(*next);
    }
  }
}

void SkinnyShape::chooseVariants(CodeBuilder &host) {
  AlignmentCheck check(host);
  auto requireChunks = [&](const Element *root, const Axis &axis) {
    check.isPossible &= !axis.dims.empty();
    if (axis.dims.empty())
      return;
    check.requireMultiple(axis.extents.back(), chunkLength);
    forEachLoad(root, [&](const Element &load) {
      check.requireVectors(values.getView(load.tensor), load.indices,
                           axis.dims.back(), chunkLength);
    });
  };
  requireChunks(plan.activations, depth);
  for (const Element &each : plan.elements)
    if (each.kind == Element::Kind::Gathered)
      check.requireNonZero(values.getView(each.tensor).getNumElements());
  SmallVector<Size> counts = {depth.getCount()};
  for (const SkinnyPlan::Reduction &reduction : plan.reductions) {
    Axis terms(reduction.termLoops, getExtents(reduction.result));
    if (!plan.isGrouped())
      requireChunks(reduction.term, terms);
    counts.push_back(terms.getCount());
  }
  for (const SkinnyPlan::Store &store : plan.plainStores)
    counts.push_back(Axis(store.columnDims, getSizes(store)).getCount());

  AlignmentCheck chunks = check, pairs = check;
  for (const SkinnyPlan::Part &part : plan.parts) {
    Axis columns = getColumns(part);
    counts.push_back(plan.isGrouped() ? columns.getCount() * tokens.getCount() *
                                            std::ssize(plan.parts)
                                      : columns.getCount());
    for (const SkinnyPlan::Store &store : part.columnStores)
      counts.push_back(Axis(store.tokenDims, getSizes(store)).getCount());
    size_t numDims = columns.dims.size();
    for (const SkinnyPlan::Read &read : part.reads)
      chunks.isPossible &=
          chunks.requireVectors(getWeights(read), getWeightIndices(read),
                                numDims + depth.dims.size() - 1, chunkLength);
    const SkinnyPlan::Read &read = part.reads.front();
    pairs.isPossible &=
        part.reads.size() == 1 && numDims > 0 &&
        pairs.requireVectors(getWeights(read), getWeightIndices(read),
                             numDims - 1, 2);
    if (pairs.isPossible)
      pairs.requireMultiple(columns.extents.back(), 2);
  }
  if (chunks.isPossible || pairs.isPossible) {
    access = chunks.isPossible ? WeightAccess::Chunks : WeightAccess::Pairs;
    check = chunks.isPossible ? chunks : pairs;
  }

  variants = KernelVariants::withoutVectors(counts);
  if (!check.isPossible)
    return;
  variants.fast = {chunkLength, variants.general.has32BitIndices};
  variants.isFast = check.holds();
  // With two blocks on a multiprocessor, one loads while the other computes, as
  // in the kernels that were timed. That leaves a thread 64 registers, which is
  // too few for a prologue: RMSNorm spills once a warp takes several rounds.
  if (access == WeightAccess::Chunks && plan.reductions.empty() &&
      plan.activations->kind == Element::Kind::Load &&
      SkinnyTile::countGroups(tokens.getCount()) == 1)
    variants.fast.minBlocks = 2;
}

/// A longer name would be cut off in a profile's table.
static constexpr size_t maxWords = 4;

/// For example, "norm_matmul2_neg_exp_add_div_bf16" for SwiGLU.
static std::string getName(const SkinnyPlan &plan, Block *body, Type element) {
  DenseSet<Operation *> epilogue;
  for (const SkinnyMatmul &matmul : plan.matmuls)
    epilogue.insert(matmul.op);
  SetVector<StringRef> words;
  bool scatters = false;
  auto addWords = [&](Operation &op) {
    bool follows = false;
    op.walk([&](Operation *nested) {
      for (Value operand : nested->getOperands())
        follows |= epilogue.contains(operand.getDefiningOp());
    });
    scatters |= isa<compute::ScatterOp>(op);
    if (follows)
      epilogue.insert(&op);
    if (auto generic = dyn_cast<linalg::GenericOp>(op); follows && generic)
      for (Operation &each : generic.getBody()->without_terminator())
        if (StringRef word = getWordForName(&each);
            !word.empty() && words.size() < maxWords)
          words.insert(word);
  };
  if (body)
    llvm::for_each(*body, addWords);
  std::string name = plan.isGrouped()          ? "grouped_matmul"
                     : plan.reductions.empty() ? "matmul"
                                               : "norm_matmul";
  llvm::raw_string_ostream stream(name);
  if (plan.matmuls.size() > 1)
    stream << plan.matmuls.size();
  if (!plan.headReductions.empty())
    stream << "_norm";
  for (StringRef word : words)
    stream << '_' << word;
  stream << (scatters ? "_scatter_" : "_") << element;
  return name;
}

Launch SkinnyShape::describe(Block *body) const {
  Launch launch{"matmul",
                getName(plan, body, element),
                element,
                countBytes(plan, values),
                {}};
  SizeSum columns;
  for (const SkinnyPlan::Part &part : plan.parts) {
    Size rows = getColumns(part).getCount() * std::ssize(part.reads);
    columns.push_back(rows);
    launch.bytes.push_back(usedGroups * rows * depth.getCount() *
                           getElementBytes(element));
    launch.flops.push_back(rows * depth.getCount() * tokens.getCount() * 2);
  }
  if (plan.isGrouped())
    launch.details = {{"Groups", {groups}}, {"GroupsRows", {1}}};
  else
    launch.details = {
        {"M", {tokens.getCount()}}, {"N", columns}, {"K", {depth.getCount()}}};
  return launch;
}
