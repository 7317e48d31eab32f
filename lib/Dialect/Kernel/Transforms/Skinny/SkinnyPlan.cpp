//===- SkinnyPlan.cpp - What a skinny matmul's threads compute ------------===//

#include "dtensor/Dialect/Kernel/Transforms/SkinnyPlan.h"

#include "ViewIndices.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Linalg/Utils/Utils.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;
using Element = SkinnyPlan::Element;
using Store = SkinnyPlan::Store;

/// A limit on code size, since each box of a result is computed separately.
static constexpr size_t maxBoxes = 8;

//===----------------------------------------------------------------------===//
// Single ops
//===----------------------------------------------------------------------===//

static bool hasPlainMaps(GenericOp op) {
  return op.hasPureTensorSemantics() &&
         llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
           return map.dropZeroResults().isProjectedPermutation();
         });
}

std::optional<SkinnyMatmul> SkinnyMatmul::match(GenericOp op, unsigned side) {
  if (!isMatmul(op) || !hasPlainMaps(op) ||
      getElementTypeOrSelf(op.getInputs()[0]).getIntOrFloatBitWidth() != 16)
    return std::nullopt;
  SkinnyMatmul matmul;
  matmul.op = op;
  matmul.activations = op.getDpsInputOperand(side);
  matmul.weights = op.getDpsInputOperand(1 - side);
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  AffineMap result = op.getIndexingMapsArray().back();
  for (OpOperand *input : {matmul.activations, matmul.weights}) {
    AffineMap other = op.getIndexingMapsArray()[1 - input->getOperandNumber()];
    for (auto [dim, index] :
         llvm::enumerate(op.getMatchingIndexingMap(input).getResults())) {
      auto indexed = dyn_cast<AffineDimExpr>(index);
      if (!indexed || extents[indexed.getPosition()] == 1)
        continue;
      unsigned loop = indexed.getPosition();
      bool isKept = result.isFunctionOfDim(loop);
      if (isKept == other.isFunctionOfDim(loop) || extents[loop] == 0)
        return std::nullopt;
      if (input == matmul.activations) {
        (isKept ? matmul.tokenLoops : matmul.depthLoops).push_back(loop);
        (isKept ? matmul.tokenDims : matmul.depthDims).push_back(dim);
      } else if (isKept) {
        matmul.columnLoops.push_back(loop);
      }
    }
  }
  size_t numLoops = matmul.tokenLoops.size() + matmul.depthLoops.size() +
                    matmul.columnLoops.size();
  if (matmul.depthLoops.empty() ||
      numLoops + llvm::count(extents, 1) != extents.size())
    return std::nullopt;
  return matmul;
}

static constexpr StringLiteral weightsFirstAttrName = "weights_first";
static constexpr StringLiteral constantWeightsAttrName = "constant_weights";

void SkinnyMatmul::mark(bool areWeightsConstant) {
  auto unit = UnitAttr::get(op.getContext());
  if (weights->getOperandNumber() == 0)
    op->setAttr(weightsFirstAttrName, unit);
  if (areWeightsConstant)
    op->setAttr(constantWeightsAttrName, unit);
}

std::optional<SkinnyMatmul> SkinnyMatmul::matchMarked(GenericOp op) {
  return match(op, op->hasAttr(weightsFirstAttrName) ? 1 : 0);
}

bool SkinnyMatmul::hasConstantWeights() const {
  return op->hasAttr(constantWeightsAttrName);
}

bool SkinnyMatmul::sharesActivationsWith(const SkinnyMatmul &other) const {
  return activations->get() == other.activations->get() &&
         tokenDims == other.tokenDims && depthDims == other.depthDims;
}

/// The op that reduces into `result` of a generic, or null.
static Operation *findCombiner(OpResult result) {
  auto op = cast<GenericOp>(result.getOwner());
  unsigned number = result.getResultNumber();
  return kernel::findCombiner(
      op.getRegionOutputArgs()[number],
      op.getBody()->getTerminator()->getOperand(number));
}

/// The scalar that the init of `result` is filled with, or null.
static Value getInitial(OpResult result) {
  auto fill = kernel::getDestination(result)->get().getDefiningOp<GenericOp>();
  return fill ? getFillValue(fill) : nullptr;
}

bool SkinnyMatmul::startsFromZero() {
  Value initial = getInitial(op->getResult(0));
  return initial && matchPattern(initial, m_AnyZeroFloat());
}

static bool isReduced(OpResult result) {
  auto op = cast<GenericOp>(result.getOwner());
  return !op.getRegionOutputArgs()[result.getResultNumber()].use_empty();
}

bool dtensor::isTraceable(GenericOp op) {
  auto isArithmetic = [](Operation &each) {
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

static bool anyDependsOn(ArrayRef<AffineExpr> indices, unsigned dim) {
  return llvm::any_of(
      indices, [&](AffineExpr index) { return index.isFunctionOfDim(dim); });
}

bool Element::dependsOn(unsigned dim) const {
  return anyDependsOn(indices, dim);
}

//===----------------------------------------------------------------------===//
// Tracing elements
//===----------------------------------------------------------------------===//

namespace {

/// Traces elements as functions of the points of one box.
class Tracer {
public:
  Tracer(SkinnyPlan &plan, const DenseSet<Operation *> &members,
         ArrayRef<int64_t> sizes)
      : plan(plan), members(members), sizes(sizes) {}

  /// The indices of the box's points, if it starts at `offsets`.
  Indices getIndices(MLIRContext *context, ArrayRef<int64_t> offsets = {});
  /// Follows views and insertions, to a generic's result or a tensor from
  /// outside. Returns null if it cannot.
  Value lookThrough(Value tensor, Indices &indices);
  /// Returns null if `blocked` is set.
  const Element *trace(Value tensor, Indices indices);

  /// The op at which tracing failed.
  Operation *blocked = nullptr;
  /// If set, tracing may succeed on the two halves of the box.
  std::optional<Cut> cut;
  SkinnyPlan::Sources sources;

private:
  Element *compute(OpResult result, const Indices &loops);
  /// Returns the kind and the number for elements of `result`.
  std::optional<std::pair<Element::Kind, size_t>> addReduction(OpResult result);

  SkinnyPlan &plan;
  const DenseSet<Operation *> &members;
  ArrayRef<int64_t> sizes;
  DenseMap<std::pair<Value, AffineMap>, const Element *> known;
};

} // namespace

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
         !isa<GenericOp, tensor::EmptyOp>(tensor.getDefiningOp())) {
    Operation *op = tensor.getDefiningOp();
    tensor =
        isTraceableView(op) ? followView(op, indices, sizes, cut) : nullptr;
    if (!tensor)
      blocked = op;
  }
  return tensor;
}

Element *Tracer::compute(OpResult result, const Indices &loops) {
  auto op = cast<GenericOp>(result.getOwner());
  Element &element = plan.elements.emplace_back();
  element.kind = Element::Kind::Compute;
  element.tensor = result;
  element.indices = loops;
  Value value = getBodyValue(element);
  DenseSet<Value> used = {value};
  for (Operation *each : getOpsFor(value, op.getBody()))
    used.insert_range(each->getOperands());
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
  if (terms.blocked || (terms.sources.empty() && rows > maxSkinnyTokens)) {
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
  auto add = [&](Element::Kind kind, const Indices &at, size_t number) {
    Element *element = &plan.elements.emplace_back(
        Element{kind, tensor, at, {}, number, AffineMap()});
    known[key] = element;
    return element;
  };
  Operation *source = tensor.getDefiningOp();
  if (!members.contains(source))
    return add(Element::Kind::Load, indices, 0);
  auto op = dyn_cast<GenericOp>(source);
  auto *matmul = llvm::find_if(
      plan.matmuls, [&](const SkinnyMatmul &each) { return each.op == op; });
  if (matmul == plan.matmuls.end() && (!op || !isTraceable(op))) {
    blocked = source;
    return nullptr;
  }

  auto result = cast<OpResult>(tensor);
  Indices loops(op.getNumLoops(), getAffineConstantExpr(0, context));
  for (auto [loop, index, size] :
       llvm::zip_equal(op.getIndexingMapMatchingResult(result).getResults(),
                       indices, getShape(result)))
    if (size != 1 && isa<AffineDimExpr>(loop))
      loops[cast<AffineDimExpr>(loop).getPosition()] = index;
  if (matmul != plan.matmuls.end())
    return sources.sums.emplace_back(
        add(Element::Kind::Sum, loops, matmul - plan.matmuls.begin()));
  if (isReduced(result)) {
    auto reduction = addReduction(result);
    if (!reduction)
      return nullptr;
    Element *reduced = add(reduction->first, loops, reduction->second);
    if (reduced->kind == Element::Kind::HeadReduced)
      sources.headReduced.push_back(reduced);
    return reduced;
  }
  const Element *computed = compute(result, loops);
  return known[key] = computed;
}

//===----------------------------------------------------------------------===//
// Stores and parts
//===----------------------------------------------------------------------===//

template <typename T>
static SmallVector<T> pick(const SmallVector<T> &all, ArrayRef<unsigned> dims) {
  return llvm::map_to_vector(dims, [&](unsigned dim) { return all[dim]; });
}

/// The product of the static `sizes`, and the number of dynamic ones.
static std::pair<int64_t, int64_t> count(ArrayRef<int64_t> sizes) {
  int64_t product = 1;
  for (int64_t size : sizes)
    product *= ShapedType::isStatic(size) ? size : 1;
  return {product, llvm::count(sizes, ShapedType::kDynamic)};
}

/// How far `indices` move when `dim` goes from 0 to 1.
static SmallVector<int64_t> getSteps(AffineMap indices, unsigned dim) {
  SmallVector<int64_t> point(indices.getNumDims());
  auto origin = indices.compose(point);
  point[dim] = 1;
  SmallVector<int64_t> steps(indices.compose(point));
  for (auto [step, start] : llvm::zip_equal(steps, origin))
    step -= start;
  return steps;
}

/// Gives each dimension of `store` that does not count heads to the tokens or
/// to the columns.
static void divideDims(const SkinnyPlan &plan, Store &store) {
  for (auto [dim, size] : llvm::enumerate(store.sizes)) {
    auto selectsToken = [&](const Element *source) {
      if (source->kind == Element::Kind::HeadReduced)
        return source->dependsOn(dim);
      return anyDependsOn(
          pick(source->indices, plan.matmuls[source->number].tokenLoops), dim);
    };
    bool isToken = llvm::any_of(store.sources.sums, selectsToken) ||
                   llvm::any_of(store.sources.headReduced, selectsToken);
    if (size != 1 && !llvm::is_contained(store.headDims, dim))
      (isToken ? store.tokenDims : store.columnDims).push_back(dim);
  }
}

/// A scatter's thread looks at all later updates of its element, so there must
/// be few.
static bool scattersOnlyTokens(const Store &store) {
  auto scatter = store.result.getDefiningOp<compute::ScatterOp>();
  return !scatter || store.sizes[scatter.getDim()] == 1 ||
         llvm::is_contained(store.tokenDims, scatter.getDim());
}

/// Gives each of the sums of `store` a row. Returns false unless it has one
/// element for each token and column.
static bool findRows(const SkinnyPlan &plan, Store &store) {
  MLIRContext *context = store.result.getContext();
  ArrayRef<Element *> sums = store.sources.sums;
  if (sums.empty())
    return true;
  SkinnyMatmul first = plan.matmuls.front();
  if (count(pick(store.sizes, store.tokenDims)) !=
      count(pick(first.op.getStaticLoopRanges(), first.tokenLoops)))
    return false;

  // Order the columns as the weights' rows are, so that a transposed store has
  // the same reads as any other.
  auto getRow = [&](const Element *sum) {
    return AffineMap::get(
        store.sizes.size(), 0,
        pick(sum->indices, plan.matmuls[sum->number].columnLoops), context);
  };
  AffineMap leading = getRow(sums.front());
  llvm::sort(store.columnDims, [&](unsigned a, unsigned b) {
    return getSteps(leading, a) > getSteps(leading, b);
  });
  Indices renamed(store.sizes.size());
  for (auto [position, dim] : llvm::enumerate(store.columnDims))
    renamed[dim] = getAffineDimExpr(position, context);
  for (Element *sum : sums) {
    AffineMap row = getRow(sum);
    for (auto [dim, name] : llvm::enumerate(renamed))
      if (row.isFunctionOfDim(dim) != static_cast<bool>(name))
        return false;
    sum->row = simplifyAffineMap(
        row.replaceDimsAndSymbols(renamed, {}, store.columnDims.size(), 0));
  }
  return true;
}

/// The tensor that the members insert into to make `result`, or else `result`.
static Value skipInsertions(Value result,
                            const DenseSet<Operation *> &members) {
  while (auto insert = result.getDefiningOp<tensor::InsertSliceOp>()) {
    if (!members.contains(insert))
      break;
    result = insert.getDest();
  }
  return result;
}

/// Whether `plan` may load what `result` overwrites. A read between two
/// insertions loads from their destination, and no thread waits for it before
/// it stores the second.
static bool overwritesLoads(const SkinnyPlan &plan,
                            const DenseSet<Operation *> &members,
                            Value result) {
  auto last = result.getDefiningOp<tensor::InsertSliceOp>();
  Value destination = skipInsertions(result, members);
  return last && last.getDest() != destination &&
         llvm::any_of(plan.elements, [&](const Element &element) {
           return element.kind == Element::Kind::Load &&
                  element.tensor == destination;
         });
}

/// Appends the stores for `result`. A box is cut wherever it spans more than
/// one operand of a concatenation.
static std::optional<SkinnyPlan::Obstacle>
addStores(SkinnyPlan &plan, const DenseSet<Operation *> &members, Value result,
          SmallVectorImpl<Store> &stores) {
  Operation *op = result.getDefiningOp();
  auto scatter = dyn_cast_if_present<compute::ScatterOp>(op);
  Value destination = skipInsertions(result, members);
  SmallVector<Store, 0> boxes(1);
  boxes[0].result = result;
  boxes[0].domain = scatter ? scatter.getInputs()[1] : result;
  boxes[0].sizes.assign(getShape(boxes[0].domain));
  boxes[0].offsets.resize(boxes[0].sizes.size());
  for (size_t numBoxes = 1; !boxes.empty();) {
    Store store = boxes.pop_back_val();
    Tracer tracer(plan, members, store.sizes);
    Indices indices = tracer.getIndices(result.getContext(), store.offsets);
    if (scatter) {
      // A dimension of size 1 of the targets is broadcast.
      Value targets = scatter.getInputs()[0];
      Indices at = indices;
      for (auto [index, size] : llvm::zip_equal(at, getShape(targets)))
        if (size == 1)
          index = index * 0;
      store.target = tracer.trace(targets, at);
    }
    if (scatter && (scatter.getAccumulate() || !tracer.sources.empty()))
      return {{op, "a scatter adds, or its indices depend on a matmul"}};
    if (Value source = tracer.lookThrough(store.domain, indices)) {
      // An insertion leaves the rest of its destination as it is.
      if (source == destination && source != result)
        continue;
      store.value = tracer.trace(source, indices);
    }
    if (std::optional<Cut> cut = tracer.cut;
        cut && ++numBoxes <= maxBoxes &&
        !(scatter && cut->dim == scatter.getDim())) {
      boxes.append(2, store);
      boxes.back().sizes[cut->dim] = cut->at;
      boxes.end()[-2].offsets[cut->dim] += cut->at;
      boxes.end()[-2].sizes[cut->dim] -= cut->at;
      continue;
    }
    if (tracer.blocked)
      return {{op, "its elements cannot be traced to a matmul's"}};
    store.sources = tracer.sources;
    stores.push_back(store);
  }
  return std::nullopt;
}

static SmallVector<SkinnyPlan::Read, 2> getReads(const Store &store) {
  SmallVector<SkinnyPlan::Read, 2> reads;
  for (const Element *sum : store.sources.sums)
    if (SkinnyPlan::Read read{sum->number, sum->row};
        !llvm::is_contained(reads, read))
      reads.push_back(read);
  return reads;
}

static SmallVector<int64_t> getColumns(const Store &store) {
  return pick(store.sizes, store.columnDims);
}

//===----------------------------------------------------------------------===//
// Heads
//===----------------------------------------------------------------------===//

namespace {

/// Finds all the sums that the elements of a store need, also through
/// reductions.
class ColumnFinder {
public:
  ColumnFinder(const SkinnyPlan &plan, const Store &store)
      : box(store.sizes), plan(plan) {
    visit(store.sources, {});
  }

  /// The store's sizes, and then those of the reductions' terms.
  SmallVector<int64_t> box;
  /// Each sum, with the number of its column as a function of `box`.
  SmallVector<std::pair<const Element *, AffineExpr>> columns;
  /// The number of terms in the widest reduction.
  int64_t width = 0;
  /// False if the columns have no static strides, or if the terms of one
  /// reduction need different results of another.
  bool isRegular = true;

private:
  void visit(const SkinnyPlan::Sources &sources, const Indices &point);

  const SkinnyPlan &plan;
};

} // namespace

void ColumnFinder::visit(const SkinnyPlan::Sources &sources,
                         const Indices &point) {
  for (const Element *sum : sources.sums) {
    SkinnyMatmul matmul = plan.matmuls[sum->number];
    SmallVector<int64_t> extents = matmul.op.getStaticLoopRanges();
    AffineExpr column = getAffineConstantExpr(0, sum->tensor.getContext());
    for (unsigned loop : matmul.columnLoops) {
      if (ShapedType::isStatic(extents[loop]))
        column = column * extents[loop];
      else
        isRegular &= loop == matmul.columnLoops.front();
      column = column + sum->indices[loop].replaceDims(point);
    }
    columns.emplace_back(sum, column);
  }
  for (const Element *reduced : sources.headReduced) {
    const SkinnyPlan::Reduction &reduction =
        plan.headReductions[reduced->number];
    auto op = cast<GenericOp>(reduction.result.getOwner());
    SmallVector<int64_t> extents = op.getStaticLoopRanges();
    Indices loops =
        llvm::map_to_vector(reduced->indices, [&](AffineExpr index) {
          return index.replaceDims(point);
        });
    for (unsigned loop : reduction.termLoops) {
      loops[loop] = getAffineDimExpr(box.size(), op.getContext());
      box.push_back(extents[loop]);
      for (const Element *inner : reduction.sources.headReduced)
        isRegular &= !inner->dependsOn(loop);
    }
    width = std::max(width, count(pick(extents, reduction.termLoops)).first);
    visit(reduction.sources, loops);
  }
}

/// Finds the dimensions of `store` that count its heads. Returns false unless
/// each element needs the columns of one head.
static bool findHeads(const ColumnFinder &found, int64_t width, Store &store) {
  std::optional<int64_t> first;
  for (auto [sum, column] : found.columns) {
    AffineExpr head = divideIndex(column, width, found.box).first;
    if (!first)
      for (unsigned dim : llvm::seq(store.sizes.size()))
        if (head.isFunctionOfDim(dim))
          store.headDims.push_back(dim);
    int64_t stride = 1;
    for (unsigned dim : llvm::reverse(store.headDims)) {
      head = head - getAffineDimExpr(dim, head.getContext()) * stride;
      if (ShapedType::isStatic(store.sizes[dim]))
        stride *= store.sizes[dim];
      else if (dim != store.headDims.front())
        return false;
    }
    auto rest = dyn_cast<AffineConstantExpr>(
        simplifyAffineExpr(head, found.box.size(), 0));
    if (!rest || first.value_or(rest.getValue()) != rest.getValue())
      return false;
    first = store.firstHead = rest.getValue();
  }
  return true;
}

std::optional<SkinnyPlan::Obstacle> SkinnyPlan::addHeadStore(Store store) {
  Obstacle obstacle{store.result.getDefiningOp(),
                    "its elements need more than one head of a matmul"};
  ColumnFinder found(*this, store);
  Value sums = found.columns.front().first->tensor;
  auto *part = llvm::find_if(parts, [&](const Part &each) {
    return llvm::is_contained(
        llvm::map_range(each.stores,
                        [](const Store &own) { return own.result; }),
        sums);
  });
  if (!found.isRegular || llvm::any_of(found.columns, [&](const auto &column) {
        return column.first->tensor != sums;
      }))
    return obstacle;
  if (part->headWidth == 0)
    part->headWidth = found.width;
  if (part->headWidth == 0 || part->headWidth % headWidthUnit != 0 ||
      !findHeads(found, part->headWidth, store))
    return obstacle;
  divideDims(*this, store);
  if (!scattersOnlyTokens(store))
    return {{obstacle.op, "it scatters along the columns"}};
  part->headStores.push_back(store);
  return std::nullopt;
}

//===----------------------------------------------------------------------===//
// The whole plan
//===----------------------------------------------------------------------===//

std::optional<SkinnyPlan::Obstacle>
SkinnyPlan::build(const DenseSet<Operation *> &members, ValueRange results) {
  Value input = matmuls.front().activations->get();
  Tracer prologue(*this, members, getShape(input));
  activations = prologue.trace(input, prologue.getIndices(input.getContext()));
  if (!activations || !prologue.sources.empty())
    return {{prologue.blocked, "its elements cannot be traced"}};

  SmallVector<Store, 0> stores;
  for (Value result : results)
    if (auto obstacle = addStores(*this, members, result, stores))
      return obstacle;
  for (Value result : results)
    if (overwritesLoads(*this, members, result))
      return {{result.getDefiningOp(), "it writes over what another op reads"}};

  // Once a matmul's sums are in memory, all stores read them there.
  SmallVector<Store, 0> headStores, others;
  for (const Store &store : stores) {
    if (store.sources.headReduced.empty())
      continue;
    headStores.push_back(store);
    ColumnFinder found(*this, store);
    storedSums.insert(found.columns.front().first->tensor);
  }
  for (const Store &store : stores) {
    bool readsStored = llvm::any_of(store.sources.sums, [&](Element *sum) {
      return sum->tensor != store.result && storedSums.contains(sum->tensor);
    });
    if (store.sources.headReduced.empty())
      (readsStored ? headStores : others).push_back(store);
  }
  for (Value sums : storedSums)
    if (!llvm::is_contained(results, sums))
      if (auto obstacle = addStores(*this, members, sums, others))
        return obstacle;
  if (auto obstacle = addToParts(std::move(others)))
    return obstacle;
  for (const Store &store : headStores)
    if (auto obstacle = addHeadStore(store))
      return obstacle;
  return std::nullopt;
}

std::optional<SkinnyPlan::Obstacle>
SkinnyPlan::addToParts(SmallVector<Store, 0> stores) {
  for (Store &store : stores) {
    divideDims(*this, store);
    if (!findRows(*this, store) || !scattersOnlyTokens(store))
      return {{store.result.getDefiningOp(),
               "its elements are not one for each token and column"}};
  }
  // A store with one read can then join a part that has two.
  llvm::partition(
      stores, [](const Store &store) { return getReads(store).size() > 1; });

  // The last op among the stores that need a matmul's weights is blamed if the
  // kernel would read them twice.
  SmallVector<int64_t> rowsRead(matmuls.size());
  SmallVector<Operation *> lastReaders(matmuls.size());
  for (const Store &store : stores) {
    SmallVector<Read, 2> reads = getReads(store);
    Operation *op = store.result.getDefiningOp();
    if (reads.empty()) {
      // The grid is sized for the weights, and has no threads for much else.
      auto [most, mostDynamic] =
          count(getShape(matmuls.front().activations->get()));
      auto [size, numDynamic] = count(store.sizes);
      if (size > most || numDynamic > mostDynamic)
        return {{op, "too much of it does not depend on a matmul"}};
      plainStores.push_back(store);
      continue;
    }
    if (reads.size() > 2)
      return {{op, "an element needs more than two rows of weights"}};
    for (const Read &read : reads)
      if (Operation *&last = lastReaders[read.matmul];
          !last || last->isBeforeInBlock(op))
        last = op;
    auto *part = llvm::find_if(parts, [&](const Part &other) {
      return getColumns(other.stores.front()) == getColumns(store) &&
             llvm::all_of(reads, [&](const Read &read) {
               return llvm::is_contained(other.reads, read);
             });
    });
    if (part == parts.end()) {
      part = &parts.emplace_back(Part{reads, {}, {}, 0});
      for (const Read &read : reads)
        rowsRead[read.matmul] += count(getColumns(store)).first;
    }
    part->stores.push_back(store);
  }
  for (auto [matmul, rows, last] : llvm::zip(matmuls, rowsRead, lastReaders))
    if (rows >
        count(pick(matmul.op.getStaticLoopRanges(), matmul.columnLoops)).first)
      return {{last, "the weights would be read more than once"}};
  if (parts.empty())
    return {{nullptr, "nothing uses its result"}};
  return std::nullopt;
}
