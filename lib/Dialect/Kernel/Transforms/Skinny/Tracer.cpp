//===- Tracer.cpp - Following an element back to its sources --------------===//

#include "Tracer.h"

#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/Linalg/Utils/Utils.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;
using Element = SkinnyPlan::Element;

//===----------------------------------------------------------------------===//
// Single ops
//===----------------------------------------------------------------------===//

/// The op that reduces into `result` of a generic, or null.
static Operation *findCombiner(OpResult result) {
  auto op = cast<GenericOp>(result.getOwner());
  unsigned number = result.getResultNumber();
  return kernel::findCombiner(
      op.getRegionOutputArgs()[number],
      op.getBody()->getTerminator()->getOperand(number));
}

static bool isReduced(OpResult result) {
  auto op = cast<GenericOp>(result.getOwner());
  return !op.getRegionOutputArgs()[result.getResultNumber()].use_empty();
}

bool dtensor::isTraceable(GenericOp op, bool mayGather) {
  auto isArithmetic = [&](Operation &each) {
    if (isa<tensor::ExtractOp>(each))
      return mayGather;
    return each.getNumRegions() == 0 && isMemoryEffectFree(&each) &&
           llvm::none_of(each.getOperandTypes(), llvm::IsaPred<ShapedType>);
  };
  if (!hasPlainMaps(op) || op.getNumResults() == 0 ||
      !llvm::all_of(*op.getBody(), isArithmetic))
    return false;
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  SmallVector<utils::IteratorType> kinds = op.getIteratorTypesArray();
  return llvm::all_of(op.getResults(), [&](OpResult result) {
    AffineMap map = op.getIndexingMapMatchingResult(result);
    bool reduces = isReduced(result);
    for (auto [loop, extent] : llvm::enumerate(extents)) {
      bool isKept = !reduces || linalg::isParallelIterator(kinds[loop]);
      if (extent == 0 || (extent != 1 && map.isFunctionOfDim(loop) != isKept))
        return false;
    }
    for (auto [index, size] : llvm::zip(map.getResults(), getShape(result)))
      if (!isa<AffineDimExpr>(index) && size != 1)
        return false;
    return !reduces || (op.getNumReductionLoops() > 0 && findCombiner(result) &&
                        getInitial(result));
  });
}

Value dtensor::getBodyValue(const Element &element) {
  auto result = cast<OpResult>(element.tensor);
  auto op = cast<GenericOp>(result.getOwner());
  if (!isReduced(result))
    return op.getBody()->getTerminator()->getOperand(result.getResultNumber());
  Operation *combiner = findCombiner(result);
  Value total = op.getRegionOutputArgs()[result.getResultNumber()];
  return combiner->getOperand(combiner->getOperand(0) == total ? 1 : 0);
}

SmallVector<Operation *> dtensor::getOpsFor(Value value, Block *body) {
  DenseSet<Value> needed = {value};
  SmallVector<Operation *> ops;
  for (Operation &op : llvm::reverse(*body)) {
    if (llvm::none_of(op.getResults(),
                      [&](Value result) { return needed.contains(result); }))
      continue;
    ops.push_back(&op);
    needed.insert_range(op.getOperands());
  }
  std::ranges::reverse(ops);
  return ops;
}

bool dtensor::anyDependsOn(ArrayRef<AffineExpr> indices, unsigned dim) {
  return llvm::any_of(
      indices, [&](AffineExpr index) { return index.isFunctionOfDim(dim); });
}

bool Element::dependsOn(unsigned dim) const {
  return anyDependsOn(indices, dim);
}

//===----------------------------------------------------------------------===//
// Tracing elements
//===----------------------------------------------------------------------===//

Indices Tracer::getIndices(MLIRContext *context, ArrayRef<int64_t> offsets) {
  Indices indices;
  for (auto [dim, size] : llvm::enumerate(sizes))
    indices.push_back((size == 1 ? getAffineConstantExpr(0, context)
                                 : getAffineDimExpr(dim, context)) +
                      (offsets.empty() ? 0 : offsets[dim]));
  return indices;
}

Value Tracer::lookThrough(Value tensor, Indices &indices) {
  while (tensor && members.contains(tensor.getDefiningOp()) &&
         !isa<GenericOp, mlir::compute::GroupedMatmulOp, tensor::EmptyOp>(
             tensor.getDefiningOp())) {
    Operation *op = tensor.getDefiningOp();
    tensor =
        isTraceableView(op) ? followView(op, indices, sizes, cut) : nullptr;
    if (!tensor)
      blocked = op;
  }
  return tensor;
}

Element *Tracer::add(Element::Kind kind, Value tensor, const Indices &indices,
                     size_t number) {
  Element &element = plan.elements.emplace_back();
  element.kind = kind;
  element.tensor = tensor;
  element.indices = indices;
  element.number = number;
  return &element;
}

const Element *Tracer::gather(tensor::ExtractOp extract, const Indices &loops) {
  Value table = extract.getTensor();
  SmallVector<int64_t> extents =
      extract->getParentOfType<GenericOp>().getStaticLoopRanges();
  Indices indices;
  for (auto [index, size] :
       llvm::zip_equal(extract.getIndices(), getShape(table))) {
    auto loop = index.getDefiningOp<linalg::IndexOp>();
    int64_t extent = loop ? extents[loop.getDim()] : ShapedType::kDynamic;
    indices.push_back(ShapedType::isStaticShape({extent, size}) &&
                              extent <= size
                          ? loops[loop.getDim()]
                          : getAffineSymbolExpr(0, table.getContext()));
  }
  Element *element = add(Element::Kind::Gathered, table, indices);
  if (members.contains(table.getDefiningOp()))
    sources.gathered.push_back(element);
  return element;
}

Element *Tracer::compute(OpResult result, const Indices &loops) {
  auto op = cast<GenericOp>(result.getOwner());
  Element &element = *add(Element::Kind::Compute, result, loops);
  Value value = getBodyValue(element);
  DenseSet<Value> used = {value};
  for (Operation *each : getOpsFor(value, op.getBody())) {
    used.insert_range(each->getOperands());
    if (auto extract = dyn_cast<tensor::ExtractOp>(each))
      element.gathers.push_back(gather(extract, loops));
  }
  for (OpOperand *input : op.getDpsInputOperands()) {
    element.inputs.push_back(nullptr);
    if (!used.contains(op.getMatchingBlockArgument(input)))
      continue;
    Indices indices = llvm::map_to_vector(
        op.getMatchingIndexingMap(input).getResults(),
        [&](AffineExpr index) { return index.replaceDims(loops); });
    element.inputs.back() = trace(input->get(), indices);
    if (blocked)
      return nullptr;
  }
  return &element;
}

std::optional<std::pair<Element::Kind, size_t>>
Tracer::addReduction(OpResult result) {
  for (auto [number, reduction] : llvm::enumerate(plan.reductions))
    if (reduction.result == result)
      return {{Element::Kind::Reduced, number}};
  for (auto [number, reduction] : llvm::enumerate(plan.headReductions))
    if (reduction.result == result)
      return {{Element::Kind::HeadReduced, number}};
  auto op = cast<GenericOp>(result.getOwner());
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  Tracer terms(plan, members, extents);
  SkinnyPlan::Reduction reduction{
      result, findCombiner(result), getInitial(result), {}, {}, nullptr, {}};
  reduction.term = terms.compute(result, terms.getIndices(op.getContext()));
  reduction.sources = terms.sources;
  AffineMap map = op.getIndexingMapMatchingResult(result);
  int64_t rows = 1;
  for (auto [loop, extent] : llvm::enumerate(extents)) {
    bool isRow = map.isFunctionOfDim(loop);
    if (extent != 1)
      (isRow ? reduction.rowLoops : reduction.termLoops).push_back(loop);
    if (isRow && extent > 0)
      rows = std::min(rows * extent, maxSkinnyTokens + 1);
  }
  // A block of a grouped matmul has only some rows, and reduces each by itself.
  bool fits = plan.isGrouped()
                  ? terms.sources.empty() && terms.reduced.empty()
                  : terms.sources.gathered.empty() &&
                        (!terms.sources.empty() || rows <= maxSkinnyTokens);
  if (terms.blocked || !fits || plan.matmuls.empty()) {
    blocked = op;
    return std::nullopt;
  }
  if (!terms.sources.empty()) {
    plan.headReductions.push_back(reduction);
    return {{Element::Kind::HeadReduced, plan.headReductions.size() - 1}};
  }
  plan.reductions.push_back(reduction);
  return {{Element::Kind::Reduced, plan.reductions.size() - 1}};
}

const Element *Tracer::trace(Value tensor, Indices indices) {
  tensor = lookThrough(tensor, indices);
  if (!tensor)
    return nullptr;
  MLIRContext *context = tensor.getContext();
  std::pair key(tensor, AffineMap::get(sizes.size(), 0, indices, context));
  if (const Element *found = known.lookup(key))
    return found;
  Operation *source = tensor.getDefiningOp();
  auto *matmul = llvm::find_if(plan.matmuls, [&](const SkinnyMatmul &each) {
    return each.result == tensor;
  });
  bool isSum = matmul != plan.matmuls.end();
  // A dispatch gets its own copy of an empty tensor, which has no memory.
  if (!isSum && !members.contains(source) &&
      !isa_and_present<tensor::EmptyOp>(source))
    return known[key] = add(Element::Kind::Load, tensor, indices);
  auto op = dyn_cast_if_present<GenericOp>(source);
  if (!isSum && (!op || !isTraceable(op, /*mayGather=*/true))) {
    blocked = source;
    return nullptr;
  }

  AffineMap map = isSum
                      ? matmul->resultMap
                      : op.getIndexingMapMatchingResult(cast<OpResult>(tensor));
  Indices loops(map.getNumDims(), getAffineConstantExpr(0, context));
  for (auto [loop, index, size] :
       llvm::zip_equal(map.getResults(), indices, getShape(tensor)))
    if (size != 1 && isa<AffineDimExpr>(loop))
      loops[cast<AffineDimExpr>(loop).getPosition()] = index;
  Element *element = nullptr;
  if (isSum) {
    element = sources.sums.emplace_back(
        add(Element::Kind::Sum, tensor, loops, matmul - plan.matmuls.begin()));
  } else if (!isReduced(cast<OpResult>(tensor))) {
    element = compute(cast<OpResult>(tensor), loops);
  } else if (auto reduction = addReduction(cast<OpResult>(tensor))) {
    element = add(reduction->first, tensor, loops, reduction->second);
    if (element->kind == Element::Kind::HeadReduced)
      sources.headReduced.push_back(element);
    else
      reduced.push_back(element);
  }
  return known[key] = element;
}
