//===- ChunkLosses.cpp - A head and its loss, some tokens at a time -------===//
//
// Repeats the ops of a head (see Head.h) for each chunk of a rank's tokens. In
// a chunk every tensor is [tokens] or [tokens, columns], so reshapes and
// transposes disappear. So does a slice of the logits: the ops after it run on
// all the tokens, with their other operands padded.
//
//===----------------------------------------------------------------------===//

#include "Graph.h"
#include "Loss/Head.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_CHUNKLOSSESPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using Shape = SmallVector<OpFoldResult>;

/// Marks the ops that have been replaced by their chunks.
static constexpr StringLiteral replacedAttrName = "replaced";
/// Chunks are multiples of this many tokens, which keeps their rows aligned.
static constexpr int64_t tokenMultiple = 8;

static RankedTensorType typeOf(Value tensor) {
  return cast<RankedTensorType>(tensor.getType());
}

/// If `extract` reads the result of an elementwise op, makes it compute that
/// one element instead. Picking the label's log-probability then reads only the
/// logits, and the others need not be stored.
static void inlineProducer(tensor::ExtractOp extract) {
  auto producer = extract.getTensor().getDefiningOp<linalg::GenericOp>();
  if (!producer || producer.getNumResults() != 1 ||
      !producer.getIndexingMapsArray().back().isIdentity() ||
      producer.payloadUsesValueFromOperand(producer.getDpsInitOperand(0)) ||
      producer.hasIndexSemantics() ||
      !llvm::all_of(producer.getInputs(), [](Value input) {
        // What rounds a matmul's result must remain its only user.
        auto source = input.getDefiningOp<linalg::GenericOp>();
        return isa<TensorType>(input.getType()) &&
               !(source && isMatmul(source));
      }))
    return;
  ImplicitLocOpBuilder b(extract.getLoc(), extract);
  IRMapping elements;
  SmallVector<tensor::ExtractOp> reads;
  for (OpOperand *input : producer.getDpsInputOperands()) {
    SmallVector<Value> indices;
    for (AffineExpr expr :
         producer.getMatchingIndexingMap(input).getResults()) {
      auto loop = dyn_cast<AffineDimExpr>(expr);
      indices.push_back(loop ? extract.getIndices()[loop.getPosition()]
                             : arith::ConstantIndexOp::create(b, 0));
    }
    reads.push_back(tensor::ExtractOp::create(b, input->get(), indices));
    elements.map(producer.getMatchingBlockArgument(input),
                 reads.back().getResult());
  }
  for (Operation &op : producer.getBody()->without_terminator())
    b.clone(op, elements);
  extract.replaceAllUsesWith(elements.lookupOrDefault(
      producer.getBody()->getTerminator()->getOperand(0)));
  extract.erase();
  llvm::for_each(reads, inlineProducer);
}

namespace {
class Chunker {
public:
  Chunker(linalg::GenericOp matmul, Head &head, bool roundsSums)
      : matmul(matmul), head(head), roundsSums(roundsSums),
        b(matmul.getLoc(), matmul) {}

  /// Adds the ops that lie between those of the head, and moves the ops that
  /// depend on it out of the way. Fails if there is no room for chunks.
  LogicalResult isolate();
  void run(int64_t count);

private:
  bool isInside(Value value) {
    return head.ops.contains(value.getDefiningOp());
  }
  bool isUsedOutside(Value value);
  template <typename OpT>
  OpFoldResult combine(OpFoldResult lhs, OpFoldResult rhs) {
    return getAsOpFoldResult(b.createOrFold<OpT>(
        getValueOrCreateConstantIndexOp(b, b.getLoc(), lhs),
        getValueOrCreateConstantIndexOp(b, b.getLoc(), rhs)));
  }
  Shape getSizes(Value tensor) {
    return tensor::getMixedSizes(b, b.getLoc(), tensor);
  }
  Value buildZeros(const Shape &shape, Type element);

  Value flatten(Value tensor, std::optional<unsigned> column);
  Value unflatten(Value flat, const Shape &shape,
                  std::optional<unsigned> column);
  Value pad(Value flat, OffsetSizeAndStrideOpInterface window);
  Value crop(Value flat, OffsetSizeAndStrideOpInterface window);
  Value slice(Value flat);
  Value getChunk(Value whole);
  Value remakeBlank(Value blank, std::optional<unsigned> column);

  void emitLoops(linalg::LinalgOp op);
  void rewriteIndices(linalg::GenericOp chunk, ArrayRef<AffineExpr> loops);
  void emitMasked(tensor::InsertSliceOp op);
  void emit(Operation *op);
  linalg::GenericOp getRoundingOfSum(Value sum);
  void collect(Value whole);

  linalg::GenericOp matmul;
  Head &head;
  bool roundsSums;
  ImplicitLocOpBuilder b;
  SmallVector<Operation *> ops;
  /// The number of tokens, and the ones in the current chunk.
  OpFoldResult tokens, begin, length;
  /// The inputs as [tokens] or [tokens, columns], and the masks of windows.
  DenseMap<Value, Value> flattened;
  DenseMap<Value, Value> chunks;
  /// The results so far: sums, and flat tensors that are partly filled.
  llvm::MapVector<Value, Value> totals;
};
} // namespace

bool Chunker::isUsedOutside(Value value) {
  return llvm::any_of(value.getUsers(), [&](Operation *user) {
    return !isa<tensor::DimOp>(user) &&
           !head.ops.contains(matmul->getBlock()->findAncestorOpInBlock(*user));
  });
}

/// Whether `flatten` can take a tensor, which needs its column to be last.
static bool isColumnLast(Value tensor, std::optional<unsigned> column) {
  return !column ||
         (*column > 0 &&
          llvm::all_of(typeOf(tensor).getShape().drop_front(*column + 1),
                       [](int64_t size) { return size == 1; }));
}

LogicalResult Chunker::isolate() {
  Block &body = *matmul->getBlock();
  DenseSet<Operation *> before(llvm::from_range, head.ops), after = before;
  for (Operation &op : llvm::reverse(body))
    if (before.contains(&op))
      for (Value input : getInputs(&op))
        before.insert(input.getDefiningOp());
  SmallVector<Operation *> dependent;
  for (Operation &op : body.without_terminator()) {
    if (!head.ops.contains(&op)) {
      if (llvm::none_of(getInputs(&op), [&](Value input) {
            return after.contains(input.getDefiningOp());
          }))
        continue;
      after.insert(&op);
      if (!before.contains(&op)) {
        dependent.push_back(&op);
        continue;
      }
      if (failed(head.add(&op)))
        return failure();
    }
    ops.push_back(&op);
  }

  for (Operation *op : ops) {
    // A sum over the tokens is not complete before the last chunk.
    if (llvm::any_of(getInputs(op), [&](Value input) {
          return isInside(input) && !head.rows.contains(input);
        }))
      return failure();
    SmallVector<Value> crossing = llvm::filter_to_vector(
        getInputs(op), [&](Value input) { return !isInside(input); });
    for (Value result : op->getResults())
      if (isUsedOutside(result))
        crossing.push_back(result);
    if (!llvm::all_of(crossing, [&](Value value) {
          return !isa<collective::FutureType>(value.getType()) &&
                 isColumnLast(value, head.rows.lookup(value).column);
        }))
      return failure();
  }
  Operation *last = ops.back();
  for (Operation *op : llvm::reverse(dependent))
    if (op->isBeforeInBlock(last))
      op->moveAfter(last);
  b.setInsertionPointAfter(last);
  return success();
}

//===----------------------------------------------------------------------===//
// Tensors by tokens
//===----------------------------------------------------------------------===//

/// The dimensions of a tensor of `rank` that become each of a flat one's.
static SmallVector<ReassociationIndices>
getFlatGroups(int64_t rank, std::optional<unsigned> column) {
  SmallVector<ReassociationIndices> groups(column ? 2 : 1);
  for (int64_t dim : llvm::seq(rank))
    groups[column && dim >= *column].push_back(dim);
  return groups;
}

static Value castTo(ImplicitLocOpBuilder &b, Value tensor, Type type) {
  return b.createOrFold<tensor::CastOp>(type, tensor);
}

Value Chunker::buildZeros(const Shape &shape, Type element) {
  Value zero = arith::ConstantOp::create(b, b.getZeroAttr(element));
  Value empty = tensor::EmptyOp::create(b, shape, element);
  return linalg::FillOp::create(b, zero, empty).result();
}

Value Chunker::flatten(Value tensor, std::optional<unsigned> column) {
  auto groups = getFlatGroups(typeOf(tensor).getRank(), column);
  if (std::ssize(groups) == typeOf(tensor).getRank())
    return tensor;
  return tensor::CollapseShapeOp::create(b, tensor, groups);
}

Value Chunker::unflatten(Value flat, const Shape &shape,
                         std::optional<unsigned> column) {
  auto type = typeOf(flat).clone(decomposeMixedValues(shape).first);
  auto groups = getFlatGroups(type.getRank(), column);
  if (std::ssize(groups) == type.getRank())
    return castTo(b, flat, type);
  flat = castTo(b, flat,
                tensor::CollapseShapeOp::inferCollapsedType(type, groups));
  return tensor::ExpandShapeOp::create(b, type, flat, groups, shape);
}

namespace {
/// A window of a wide tensor, applied to a flat tensor with other columns.
struct Window {
  Window(OffsetSizeAndStrideOpInterface slice, Shape wideSizes,
         const Shape &flatSizes)
      : whole(std::move(wideSizes)), offsets(slice.getMixedOffsets()),
        sizes(slice.getMixedSizes()), strides(slice.getMixedStrides()) {
    if (flatSizes.size() == 2) {
      whole.back() = sizes.back() = flatSizes.back();
      column = whole.size() - 1;
      return;
    }
    for (Shape *each : {&whole, &offsets, &sizes, &strides})
      each->pop_back();
  }

  Shape whole, offsets, sizes, strides;
  std::optional<unsigned> column;
};
} // namespace

/// Adds zeros for the tokens outside `window`.
Value Chunker::pad(Value flat, OffsetSizeAndStrideOpInterface window) {
  Window w(window, getSizes(Head::getWhole(window)), getSizes(flat));
  Value part = unflatten(flat, w.sizes, w.column);
  Value zeros = buildZeros(w.whole, getElementTypeOrSelf(flat));
  return flatten(tensor::InsertSliceOp::create(b, part, zeros, w.offsets,
                                               w.sizes, w.strides),
                 w.column);
}

Value Chunker::crop(Value flat, OffsetSizeAndStrideOpInterface window) {
  Window w(window, getSizes(Head::getWhole(window)), getSizes(flat));
  return flatten(
      tensor::ExtractSliceOp::create(b, unflatten(flat, w.whole, w.column),
                                     w.offsets, w.sizes, w.strides),
      w.column);
}

/// The current chunk of `flat`.
Value Chunker::slice(Value flat) {
  Shape sizes = getSizes(flat), offsets(sizes.size(), b.getIndexAttr(0));
  offsets.front() = begin;
  sizes.front() = length;
  return tensor::ExtractSliceOp::create(b, flat, offsets, sizes,
                                        Shape(sizes.size(), b.getIndexAttr(1)));
}

Value Chunker::getChunk(Value whole) {
  if (Value chunk = chunks.lookup(whole))
    return chunk;
  if (!flattened.contains(whole)) {
    TokenRows rows = head.rows.at(whole);
    Value flat = flatten(whole, rows.column);
    flattened[whole] = rows.window ? pad(flat, rows.window) : flat;
  }
  return chunks[whole] = slice(flattened.at(whole));
}

Value Chunker::remakeBlank(Value blank, std::optional<unsigned> column) {
  Shape shape = {length};
  if (column)
    shape.push_back(tensor::getMixedSize(b, b.getLoc(), blank, *column));
  Value empty = tensor::EmptyOp::create(b, shape, getElementTypeOrSelf(blank));
  auto fill = blank.getDefiningOp<linalg::FillOp>();
  return fill ? linalg::FillOp::create(b, fill.value(), empty).result() : empty;
}

//===----------------------------------------------------------------------===//
// Ops on a chunk
//===----------------------------------------------------------------------===//

/// Makes the body of `chunk` use its own loops, and gather from chunks. `loops`
/// gives what each loop of the original op has become.
void Chunker::rewriteIndices(linalg::GenericOp chunk,
                             ArrayRef<AffineExpr> loops) {
  SmallVector<tensor::ExtractOp> gathers;
  chunk.walk([&](tensor::ExtractOp extract) { gathers.push_back(extract); });
  SmallVector<linalg::IndexOp> indices;
  chunk.walk([&](linalg::IndexOp index) { indices.push_back(index); });
  for (tensor::ExtractOp extract : gathers) {
    Value tensor = extract.getTensor();
    if (!head.rows.contains(tensor))
      continue;
    std::optional<unsigned> column = head.rows.at(tensor).column;
    SmallVector<Value> kept(column ? 2 : 1);
    for (auto [dim, size, index] :
         llvm::enumerate(typeOf(tensor).getShape(), extract.getIndices()))
      if (size != 1)
        kept[dim == column] = index;
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(chunk);
    extract.getTensorMutable().assign(getChunk(tensor));
    extract.getIndicesMutable().assign(kept);
  }
  for (linalg::IndexOp index : indices) {
    if (auto loop = dyn_cast<AffineDimExpr>(loops[index.getDim()])) {
      index.setDim(loop.getPosition());
      continue;
    }
    OpBuilder builder(index);
    index.replaceAllUsesWith(
        arith::ConstantIndexOp::create(builder, index.getLoc(), 0).getResult());
    index.erase();
  }
  llvm::for_each(gathers, inlineProducer);
}

void Chunker::emitLoops(linalg::LinalgOp op) {
  // The loops over tokens merge into one, and loops of one iteration go.
  ArrayRef<unsigned> tokenLoops = head.tokenLoops.at(op);
  SmallVector<AffineExpr> loops;
  SmallVector<utils::IteratorType> iterators;
  AffineExpr token;
  for (auto [loop, size, iterator] :
       llvm::enumerate(op.getStaticLoopRanges(), op.getIteratorTypesArray())) {
    bool isToken = llvm::is_contained(tokenLoops, loop);
    if (isToken ? token != nullptr : size == 1) {
      loops.push_back(isToken ? token : b.getAffineConstantExpr(0));
      continue;
    }
    loops.push_back(b.getAffineDimExpr(iterators.size()));
    iterators.push_back(iterator);
    if (isToken)
      token = loops.back();
  }

  SmallVector<Value> inputs, inits;
  SmallVector<AffineMap> maps;
  for (OpOperand &use : op->getOpOperands()) {
    Value operand = use.get();
    auto exprs = llvm::map_to_vector(
        op.getMatchingIndexingMap(&use).getResults(),
        [&](AffineExpr expr) { return expr.replaceDims(loops); });
    if (llvm::is_contained(exprs, token)) {
      std::optional<unsigned> column;
      for (auto [dim, expr] : llvm::enumerate(exprs))
        if (expr != token && isa<AffineDimExpr>(expr))
          column = dim;
      operand =
          isBlank(operand) ? remakeBlank(operand, column) : getChunk(operand);
      exprs = column ? decltype(exprs){token, exprs[*column]}
                     : decltype(exprs){token};
    } else if (op.isDpsInit(&use)) {
      Value sum = op->getResult(inits.size());
      if (totals.contains(sum))
        operand = totals[sum];
    }
    maps.push_back(AffineMap::get(iterators.size(), 0, exprs, b.getContext()));
    (op.isDpsInit(&use) ? inits : inputs).push_back(operand);
  }
  auto chunk = linalg::GenericOp::create(b, ValueRange(inits).getTypes(),
                                         inputs, inits, maps, iterators);
  IRMapping body;
  op->getRegion(0).cloneInto(&chunk.getRegion(), body);
  rewriteIndices(chunk, loops);
  for (auto [whole, part] :
       llvm::zip_equal(op->getResults(), chunk.getResults()))
    chunks[whole] = part;
}

/// The gradient of a window is zero for the tokens outside it.
void Chunker::emitMasked(tensor::InsertSliceOp op) {
  Value &mask = flattened[op.getResult()];
  if (!mask) {
    Shape sizes = op.getMixedSizes();
    sizes.pop_back();
    Value ones = buildFromIndices(b, sizes, b.getI1Type(), [&](ValueRange) {
      return arith::ConstantOp::create(b, b.getBoolAttr(true));
    });
    mask = pad(flatten(ones, std::nullopt), op);
  }
  Value isKept = slice(mask), source = getChunk(op.getSource());
  Type element = getElementTypeOrSelf(source);
  linalg::GenericOp masked = buildElementwise(
      b, {isKept, source},
      tensor::EmptyOp::create(b, getSizes(source), element),
      [&](ImplicitLocOpBuilder &body, ValueRange elements) {
        Value zero = arith::ConstantOp::create(body, body.getZeroAttr(element));
        return arith::SelectOp::create(body, elements[0], elements[1], zero);
      });
  SmallVector<AffineMap> maps = masked.getIndexingMapsArray();
  maps.front() = maps.front().dropResult(1);
  masked.setIndexingMapsAttr(b.getAffineMapArrayAttr(maps));
  chunks[op.getResult()] = masked.getResult(0);
}

void Chunker::emit(Operation *op) {
  b.setLoc(op->getLoc());
  if (auto loops = dyn_cast<linalg::LinalgOp>(op))
    return emitLoops(loops);
  if (auto insert = dyn_cast<tensor::InsertSliceOp>(op))
    return emitMasked(insert);
  Value chunk = getChunk(op->getOperand(0));
  if (isa<collective::AllReduceOp, collective::WaitOp>(op)) {
    Operation *clone = b.clone(*op);
    clone->setOperand(0, chunk);
    auto future = dyn_cast<collective::FutureType>(chunk.getType());
    clone->getResult(0).setType(
        future ? Type(future.getValueType())
               : collective::FutureType::get(typeOf(chunk)));
    chunk = clone->getResult(0);
  }
  chunks[op->getResult(0)] = chunk;
}

/// If the chunks of `sum` are to be added up in bf16, the op that rounds it. An
/// f32 sum of the weight's size would take more memory than the logits save.
linalg::GenericOp Chunker::getRoundingOfSum(Value sum) {
  auto op = sum.getDefiningOp<linalg::GenericOp>();
  linalg::GenericOp rounding = getOnlyRounding(sum);
  return roundsSums && op && isMatmul(op) && isZeroFill(op.getOutputs()[0]) &&
                 rounding &&
                 getElementTypeOrSelf(rounding.getResult(0)).isBF16()
             ? rounding
             : nullptr;
}

/// Adds the current chunk of a result to `totals`.
void Chunker::collect(Value whole) {
  Value chunk = chunks.at(whole);
  if (head.rows.contains(whole)) {
    Shape sizes = getSizes(chunk), offsets(sizes.size(), b.getIndexAttr(0));
    Value &total = totals[whole];
    sizes.front() = tokens;
    if (!total)
      total = tensor::EmptyOp::create(b, sizes, getElementTypeOrSelf(chunk));
    offsets.front() = begin;
    sizes.front() = length;
    total =
        tensor::InsertSliceOp::create(b, chunk, total, offsets, sizes,
                                      Shape(sizes.size(), b.getIndexAttr(1)));
    return;
  }
  linalg::GenericOp rounding = getRoundingOfSum(whole);
  if (!rounding) {
    totals[whole] = chunk;
    return;
  }
  Value &total = totals[rounding.getResult(0)];
  bool isFirst = !total;
  if (isFirst)
    total = tensor::EmptyOp::create(b, getSizes(chunk), b.getBF16Type());
  auto add = [&](ImplicitLocOpBuilder &body, ValueRange elements) {
    Value sum = elements[0];
    if (!isFirst)
      sum = arith::AddFOp::create(
          body, arith::ExtFOp::create(body, sum.getType(), elements[1]), sum);
    Operation *rounded = body.clone(rounding.getBody()->front());
    rounded->setOperand(0, sum);
    return rounded->getResult(0);
  };
  total = buildElementwise(b, chunk, total, add).getResult(0);
}

void Chunker::run(int64_t count) {
  tokens = b.getIndexAttr(1);
  Shape logits = getSizes(matmul.getOutputs()[0]);
  for (OpFoldResult size : llvm::drop_end(logits))
    tokens = combine<arith::MulIOp>(tokens, size);
  OpFoldResult step =
      combine<arith::MulIOp>(combine<arith::CeilDivSIOp>(
                                 tokens, b.getIndexAttr(count * tokenMultiple)),
                             b.getIndexAttr(tokenMultiple));
  for (int64_t index : llvm::seq(count)) {
    begin = combine<arith::MinSIOp>(
        combine<arith::MulIOp>(step, b.getIndexAttr(index)), tokens);
    length =
        combine<arith::MinSIOp>(combine<arith::SubIOp>(tokens, begin), step);
    if (index > 0 && isZeroInteger(length))
      break;
    chunks.clear();
    for (Operation *op : ops) {
      emit(op);
      for (Value result : op->getResults())
        if (isUsedOutside(result))
          collect(result);
    }
  }

  for (auto [whole, total] : totals) {
    if (auto found = head.rows.find(whole); found != head.rows.end()) {
      TokenRows rows = found->second;
      total = unflatten(rows.window ? crop(total, rows.window) : total,
                        getSizes(whole), rows.column);
    }
    whole.replaceUsesWithIf(
        castTo(b, total, whole.getType()),
        [](OpOperand &use) { return !isa<tensor::DimOp>(use.getOwner()); });
    whole.getDefiningOp()->setAttr(replacedAttrName, b.getUnitAttr());
  }
  for (Operation *op : ops)
    op->setAttr(replacedAttrName, b.getUnitAttr());
}

namespace {
struct ChunkLossesPass : dtensor::impl::ChunkLossesPassBase<ChunkLossesPass> {
  using Base::Base;

  LogicalResult chunk(linalg::GenericOp matmul) {
    func::FuncOp function = getOperation();
    std::optional<unsigned> count =
        getIndex(matmul->removeAttr(chunksAttrName));
    if (!count || *count == 0 || *count > mostChunks || !couldBeHead(matmul))
      return matmul.emitError()
             << "'chunks' must be a number from 1 to " << mostChunks
             << ", on a matmul of tensors whose result has several dimensions";
    Shapes shapes(function);
    std::optional<Head> head = Head::find(matmul, shapes);
    if (!head || !head->returned.empty())
      return success();
    Chunker chunker(matmul, *head, isForGpu);
    if (failed(chunker.isolate()))
      return success();
    chunker.run(*count);
    // The chunks' sizes refer to the old ops until they are resolved.
    if (failed(resolveSizes(function)))
      return failure();
    for (Operation &op :
         llvm::make_early_inc_range(llvm::reverse(function.front())))
      if (op.hasAttr(replacedAttrName))
        op.erase();
    eraseDeadOps(function);
    return success();
  }

  linalg::GenericOp findMarked() {
    for (auto op : getOperation().getOps<linalg::GenericOp>())
      if (op->hasAttr(chunksAttrName))
        return op;
    return nullptr;
  }

  void runOnOperation() override {
    if (!findMarked())
      return;
    if (!getOperation()->hasAttr(attr_names::perRank)) {
      findMarked().emitError(
          "only a rank's own tokens can be chunked; run --dtensor-partition "
          "first");
      return signalPassFailure();
    }
    if (failed(verifyStraightLine(getOperation())) ||
        failed(resolveSizes(getOperation())))
      return signalPassFailure();
    while (linalg::GenericOp matmul = findMarked())
      if (failed(chunk(matmul)))
        return signalPassFailure();
  }
};
} // namespace
