//===- SkinnyPlan.cpp - What a skinny matmul's threads compute ------------===//

#include "dtensor/Dialect/Kernel/Transforms/SkinnyPlan.h"

#include "Tracer.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;
using Element = SkinnyPlan::Element;
using Store = SkinnyPlan::Store;

/// A limit on code size, since each box of a result is computed separately.
static constexpr size_t maxBoxes = 8;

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

/// Whether each sum of `store` is that of the token whose number the store's
/// `tokenDims` give. A block of a grouped matmul has no others.
static bool readsOwnTokens(const SkinnyPlan &plan, const Store &store) {
  AffineExpr token = getAffineConstantExpr(0, store.result.getContext());
  for (unsigned dim : store.tokenDims) {
    if (ShapedType::isStatic(store.sizes[dim]))
      token = token * store.sizes[dim];
    else if (dim != store.tokenDims.front())
      return false;
    token = token + getAffineDimExpr(dim, token.getContext());
  }
  return llvm::all_of(store.sources.sums, [&](const Element *sum) {
    return llvm::all_of(
        pick(sum->indices, plan.matmuls[sum->number].tokenLoops),
        [&](AffineExpr own) {
          return simplifyAffineExpr(own - token, store.sizes.size(), 0) == 0;
        });
  });
}

/// Gives each of the sums of `store` a row. Returns false unless it has one
/// element for each token and column.
static bool findRows(const SkinnyPlan &plan, Store &store) {
  MLIRContext *context = store.result.getContext();
  ArrayRef<Element *> sums = store.sources.sums;
  if (sums.empty())
    return true;
  const SkinnyMatmul &first = plan.matmuls.front();
  if (count(pick(store.sizes, store.tokenDims)) !=
          count(pick(first.extents, first.tokenLoops)) ||
      (plan.isGrouped() && !readsOwnTokens(plan, store)))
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
           return element.tensor == destination &&
                  (element.kind == Element::Kind::Load ||
                   element.kind == Element::Kind::Gathered);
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
    if (plan.isGrouped() && !tracer.reduced.empty())
      return {{tracer.reduced.front()->tensor.getDefiningOp(),
               "more than the activations need its result"}};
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
    const SkinnyMatmul &matmul = plan.matmuls[sum->number];
    ArrayRef<int64_t> extents = matmul.extents;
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

/// The part that stores all of `tensor` at once, and that store.
static std::pair<SkinnyPlan::Part *, const Store *> findStore(SkinnyPlan &plan,
                                                              Value tensor) {
  for (SkinnyPlan::Part &part : plan.parts)
    for (const Store &store : part.stores)
      if (store.result == tensor && store.domain == tensor &&
          getShape(tensor).equals(store.sizes))
        return {&part, &store};
  return {};
}

std::optional<SkinnyPlan::Obstacle> SkinnyPlan::addHeadStore(Store store) {
  Obstacle obstacle{store.result.getDefiningOp(),
                    "its elements need more than one head of a matmul"};
  ColumnFinder found(*this, store);
  Value sums = found.columns.front().first->tensor;
  auto [part, ofSums] = findStore(*this, sums);
  if (!part || !found.isRegular ||
      llvm::any_of(found.columns, [&](const auto &column) {
        return column.first->tensor != sums;
      }))
    return obstacle;
  if (part->headWidth == 0)
    part->headWidth = found.width;
  bool isWholeRow =
      count(getColumns(*ofSums)) == std::pair(part->headWidth, int64_t{0});
  if (part->headWidth == 0 ||
      (part->headWidth % headWidthUnit != 0 && !isWholeRow) ||
      !findHeads(found, part->headWidth, store))
    return obstacle;
  divideDims(*this, store);
  if (!scattersOnlyTokens(store))
    return {{obstacle.op, "it scatters along the columns"}};
  part->headStores.push_back(store);
  return std::nullopt;
}

//===----------------------------------------------------------------------===//
// Gathered rows
//===----------------------------------------------------------------------===//

std::optional<SkinnyPlan::Obstacle> SkinnyPlan::addColumnStore(Store store) {
  Obstacle obstacle{store.result.getDefiningOp(),
                    "its elements need more than their own column of a matmul"};
  Part *owner = nullptr;
  for (const Element *element : store.sources.gathered) {
    auto [part, ofTable] = findStore(*this, element->tensor);
    if (!part || (owner && owner != part) || ofTable->columnDims.size() != 1)
      return obstacle;
    unsigned along = ofTable->columnDims.front();
    auto column = dyn_cast<AffineDimExpr>(element->indices[along]);
    if (!column || store.sizes[column.getPosition()] != ofTable->sizes[along] ||
        (owner && store.columnDims.front() != column.getPosition()))
      return obstacle;
    owner = part;
    store.columnDims = {column.getPosition()};
  }
  for (auto [dim, size] : llvm::enumerate(store.sizes))
    if (size != 1 && dim != store.columnDims.front())
      store.tokenDims.push_back(dim);
  if (!owner || !store.sources.sums.empty() || !scattersOnlyTokens(store))
    return obstacle;
  owner->columnStores.push_back(store);
  return std::nullopt;
}

//===----------------------------------------------------------------------===//
// The whole plan
//===----------------------------------------------------------------------===//

std::optional<SkinnyPlan::Obstacle>
SkinnyPlan::tracePrologue(const DenseSet<Operation *> &members) {
  const SkinnyMatmul &first = matmuls.front();
  for (OpOperand *operand : {first.activations, first.bounds}) {
    if (!operand)
      continue;
    Value input = operand->get();
    bool isBounds = operand == first.bounds;
    Tracer tracer(*this, members, getShape(input));
    const Element *element =
        tracer.trace(input, tracer.getIndices(input.getContext()));
    if (!element || !tracer.sources.empty())
      return {{element ? input.getDefiningOp() : tracer.blocked,
               "its elements cannot be traced"}};
    (isBounds ? bounds : activations) = element;
    if (!isGrouped())
      continue;
    for (const Element *reduced : tracer.reduced) {
      if (isBounds || reduced->dependsOn(first.depthDims.front()))
        return {{reduced->tensor.getDefiningOp(),
                 "it does not have one result for each row"}};
      rowValues.push_back(reduced);
    }
  }
  return std::nullopt;
}

std::optional<SkinnyPlan::Obstacle>
SkinnyPlan::build(const DenseSet<Operation *> &members, ValueRange results) {
  if (!matmuls.empty())
    if (auto obstacle = tracePrologue(members))
      return obstacle;

  SmallVector<Store, 0> stores;
  for (Value result : results)
    if (auto obstacle = addStores(*this, members, result, stores))
      return obstacle;
  for (Value result : results)
    if (overwritesLoads(*this, members, result))
      return {{result.getDefiningOp(), "it writes over what another op reads"}};

  for (const Store &store : stores) {
    for (const Element *element : store.sources.gathered) {
      if (!isGrouped() || isPlainView(element->tensor.getDefiningOp()))
        return {{store.result.getDefiningOp(),
                 "it gathers from a tensor that the kernel does not store"}};
      staged.insert(element->tensor);
    }
    if (!store.sources.headReduced.empty())
      staged.insert(ColumnFinder(*this, store).columns.front().first->tensor);
  }
  for (Value tensor : staged)
    if (!llvm::is_contained(results, tensor))
      if (auto obstacle = addStores(*this, members, tensor, stores))
        return obstacle;

  // Once the sums of a head are in memory, all stores read them there.
  auto isLate = [&](const Store &store) {
    if (isGrouped())
      return !store.sources.gathered.empty();
    return !store.sources.headReduced.empty() ||
           llvm::any_of(store.sources.sums, [&](Element *sum) {
             return sum->tensor != store.result && staged.contains(sum->tensor);
           });
  };
  if (auto obstacle =
          addToParts(llvm::filter_to_vector<0>(stores, std::not_fn(isLate))))
    return obstacle;
  for (const Store &store : llvm::make_filter_range(stores, isLate))
    if (auto obstacle =
            isGrouped() ? addColumnStore(store) : addHeadStore(store))
      return obstacle;
  return std::nullopt;
}

StringRef SkinnyPlan::buildFor(kernel::DispatchOp op) {
  Block *body = op.getBody();
  ValueRange results = body->getTerminator()->getOperands();
  for (auto [result, output] : llvm::zip_equal(results, op.getOutputsMutable()))
    if (!isa<OpResult>(result) ||
        kernel::getRoot(result) != op.getArgument(output))
      return "each result must be computed in one of its outs";
  DenseSet<Operation *> members(llvm::from_range,
                                llvm::make_pointer_range(*body));
  if (auto obstacle = build(members, results))
    return obstacle->reason;
  for (Value tensor : staged)
    if (!llvm::is_contained(results, tensor))
      return isGrouped()
                 ? "a tensor that is gathered from must be yielded too"
                 : "a matmul whose result is reduced must be yielded too";
  return "";
}

/// The grid is sized for the weights, and has no threads for much else.
static bool hasThreadsFor(const SkinnyPlan &plan, const Store &plain) {
  if (plan.matmuls.empty())
    return true;
  auto [most, mostDynamic] =
      count(getShape(plan.matmuls.front().activations->get()));
  auto [size, numDynamic] = count(plain.sizes);
  return !plan.isGrouped() && size <= most && numDynamic <= mostDynamic;
}

std::optional<SkinnyPlan::Obstacle>
SkinnyPlan::addToParts(SmallVector<Store, 0> stores) {
  for (Store &store : stores) {
    divideDims(*this, store);
    if (!findRows(*this, store) ||
        (!matmuls.empty() && !scattersOnlyTokens(store)))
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
      if (!hasThreadsFor(*this, store))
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
      part = &parts.emplace_back();
      part->reads = reads;
      for (const Read &read : reads)
        rowsRead[read.matmul] += count(getColumns(store)).first;
    }
    part->stores.push_back(store);
  }
  for (auto [matmul, rows, last] : llvm::zip(matmuls, rowsRead, lastReaders))
    if (rows > count(pick(matmul.extents, matmul.columnLoops)).first)
      return {{last, "the weights would be read more than once"}};
  if (parts.empty() && !matmuls.empty())
    return {{nullptr, "nothing uses its result"}};
  return std::nullopt;
}
