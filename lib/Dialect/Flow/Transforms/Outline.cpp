//===- Outline.cpp - Bodies of loops and branches as functions ------------===//

#include "Loops.h"
#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Analysis/StrictVerifier.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Flow/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::flow {
#define GEN_PASS_DEF_OUTLINEPASS
#include "dtensor/Dialect/Flow/Transforms/Passes.h.inc"
} // namespace mlir::flow

using namespace mlir;
using namespace mlir::dtensor;
using namespace mlir::flow;

static bool isTensor(Value value) { return isa<ShapedType>(value.getType()); }

/// An `scf.if` on scalars alone is left, since scalar code may hold one.
static bool needsOutlining(Operation &op) {
  if (!isa<scf::ForOp, scf::WhileOp, scf::IfOp>(op))
    return false;
  return op
      .walk([](Operation *nested) {
        return WalkResult(
            failure(isa<scf::ForOp, scf::WhileOp>(nested) ||
                    llvm::any_of(nested->getResults(), isTensor)));
      })
      .wasInterrupted();
}

/// Whether a region had better repeat `op` than take its result. A fill can
/// then have any layout, a view needs no dense copy, and a GPU's host need not
/// wait for a float that only kernels use.
static bool isWorthRepeating(Operation *op) {
  if (auto extract = dyn_cast<tensor::ExtractOp>(op))
    return isa<FloatType>(extract.getType());
  return op->hasTrait<OpTrait::ConstantLike>() ||
         isa<tensor::EmptyOp, tensor::SplatOp, linalg::FillOp, tensor::CastOp,
             tensor::CollapseShapeOp, tensor::ExpandShapeOp,
             tensor::ExtractSliceOp>(op) ||
         (isa_and_present<arith::ArithDialect>(op->getDialect()) &&
          llvm::none_of(op->getResults(), isTensor));
}

/// A scalar from a `local_map` may differ between ranks, and so may all that
/// follows from it. The ranks would then part ways at a loop or a branch.
static LogicalResult verifySameOnAllRanks(func::FuncOp function) {
  DenseSet<Value> varying;
  for (Operation &op : function.front()) {
    SetVector<Value> inputs(llvm::from_range, op.getOperands());
    getUsedValuesDefinedAbove(op.getRegions(), inputs);
    bool varies = llvm::any_of(
        inputs, [&](Value input) { return varying.contains(input); });
    if (varies && needsOutlining(op))
      return op.emitOpError("uses a scalar from a local_map, which may differ "
                            "between ranks; return it as a tensor");
    if (varies || isa<LocalMapOp>(op))
      varying.insert_range(
          llvm::make_filter_range(op.getResults(), std::not_fn(isTensor)));
  }
  return success();
}

namespace {

/// How the regions of one op get the values that they use from above.
struct Captures {
  SmallVector<Value> passed;
  /// The indices that follow from the function's sizes.
  SmallVector<Value> sizes;
  /// In program order.
  SmallVector<Operation *> repeated;
};

/// Outlines the loops and branches at the top level of one function.
class Outliner {
public:
  Outliner(func::FuncOp function, SymbolTable &symbols)
      : function(function), symbols(symbols), shapes(function) {}

  /// Returns the new functions.
  FailureOr<SmallVector<func::FuncOp>> run();

private:
  Captures findCaptures(Operation *op);
  LogicalResult verifyPassable(Operation *op, ValueRange values);
  LogicalResult requireSameShape(Operation *terminator, Value given,
                                 Value expected, const Twine &what);
  DictionaryAttr describe(Value argument);
  func::FuncOp createFunction(StringRef suffix, Block *body, ValueRange carried,
                              const Captures &captures, ValueRange results,
                              Location loc);
  void replace(Operation *op, ArrayRef<unsigned> order, RunOp run,
               const Captures &captures);
  LogicalResult outlineLoop(Operation *original);
  LogicalResult outlineBranch(scf::IfOp op);

  func::FuncOp function;
  SymbolTable &symbols;
  Shapes shapes;
  SmallVector<func::FuncOp> created;
};

} // namespace

/// The positions of the tensors among `values`, and then those of the scalars.
static SmallVector<unsigned> putTensorsFirst(ValueRange values) {
  SmallVector<unsigned> order;
  for (bool wantsTensors : {true, false})
    for (auto [index, value] : llvm::enumerate(values))
      if (isTensor(value) == wantsTensors)
        order.push_back(index);
  return order;
}

static SmallVector<Value> select(ValueRange values, ArrayRef<unsigned> order) {
  return llvm::map_to_vector(order,
                             [&](unsigned index) { return values[index]; });
}

Captures Outliner::findCaptures(Operation *op) {
  SetVector<Value> used;
  getUsedValuesDefinedAbove(op->getRegions(), used);
  Captures captures;
  SetVector<Operation *> repeated;
  for (size_t done = 0; done < used.size(); ++done) {
    Value value = used[done];
    Operation *source = value.getDefiningOp();
    if (value.getType().isIndex() &&
        Shapes::dependsOnlyOnSizes(shapes.lift(value))) {
      captures.sizes.push_back(value);
    } else if (source && isWorthRepeating(source)) {
      repeated.insert(source);
      used.insert_range(source->getOperands());
    } else {
      captures.passed.push_back(value);
    }
  }
  llvm::append_range(captures.repeated, repeated);
  llvm::sort(captures.repeated, std::mem_fn(&Operation::isBeforeInBlock));
  return captures;
}

LogicalResult Outliner::verifyPassable(Operation *op, ValueRange values) {
  for (Value value : values) {
    Type type = value.getType();
    if (type.isSignlessIntOrIndexOrFloat())
      continue;
    if (!isGlobal(type))
      return emitError(op->getLoc())
             << "a loop or a branch takes and gives only scalars and ranked "
                "global tensors, not "
             << type;
    if (!llvm::all_of(shapes.getShape(value), Shapes::dependsOnlyOnSizes))
      return emitError(op->getLoc())
             << "the shape of the " << getPlainType(type)
             << " that this takes or gives is not an expression of the "
                "function's sizes";
  }
  return success();
}

/// Emits an error if the shapes cannot be equal. If that depends on the sizes,
/// it inserts a check before `terminator`.
LogicalResult Outliner::requireSameShape(Operation *terminator, Value given,
                                         Value expected, const Twine &what) {
  if (!isTensor(given))
    return success();
  ImplicitLocOpBuilder b(terminator->getLoc(), terminator);
  for (auto [lhs, rhs] :
       llvm::zip_equal(shapes.getShape(given), shapes.getShape(expected))) {
    if (shapes.areEqual(lhs, rhs))
      continue;
    if (!Shapes::dependsOnlyOnSizes(lhs) ||
        shapes.isNonNegative(lhs - rhs - 1) ||
        shapes.isNonNegative(rhs - lhs - 1))
      return emitError(b.getLoc(), what);
    SizeBuilder sizes(b, b.getLoc(), shapes);
    Value left = sizes.build(lhs), right = sizes.build(rhs);
    cf::AssertOp::create(
        b, arith::CmpIOp::create(b, arith::CmpIPredicate::eq, left, right),
        what.str());
  }
  return success();
}

/// The attributes of the argument through which a region gets `value`.
DictionaryAttr Outliner::describe(Value value) {
  NamedAttrList attrs;
  auto type = dyn_cast<RankedTensorType>(value.getType());
  if (type && !type.hasStaticShape())
    attrs.set(attr_names::shape, shapes.getShapeAttr(shapes.getShape(value)));
  auto argument = dyn_cast<BlockArgument>(value);
  if (!argument || argument.getOwner() != &function.front())
    return attrs.getDictionary(value.getContext());

  unsigned index = argument.getArgNumber();
  bool isWritten =
      llvm::any_of(llvm::seq(function.getNumResults()), [&](unsigned result) {
        return getIndex(function.getResultAttr(result, attr_names::writes)) ==
               index;
      });
  if (type && !isWritten &&
      (function.isPublic() || function.getArgAttr(index, inputAttrName)))
    attrs.set(inputAttrName, UnitAttr::get(value.getContext()));
  if (Attribute range = function.getArgAttr(index, attr_names::range);
      range && isRegion(function))
    attrs.set(attr_names::range, range);
  return attrs.getDictionary(value.getContext());
}

/// Creates a function with the ops of `body`, which may be null. It takes
/// `carried`, which are arguments of `body`, and returns `results`.
func::FuncOp Outliner::createFunction(StringRef suffix, Block *body,
                                      ValueRange carried,
                                      const Captures &captures,
                                      ValueRange results, Location loc) {
  SmallVector<Value> arguments(carried);
  llvm::append_range(arguments, captures.passed);
  SmallVector<DictionaryAttr> attrs = llvm::map_to_vector(
      arguments, [&](Value argument) { return describe(argument); });
  for (Value size : shapes.getArguments()) {
    arguments.push_back(size);
    attrs.push_back(
        function.getArgAttrDict(cast<BlockArgument>(size).getArgNumber()));
  }

  OpBuilder builder(function.getContext());
  auto callee = func::FuncOp::create(
      loc, (function.getName() + "." + suffix).str(),
      builder.getFunctionType(ValueRange(arguments).getTypes(),
                              results.getTypes()));
  callee->setDiscardableAttrs(function->getDiscardableAttrDictionary());
  callee->setAttr(regionAttrName, builder.getUnitAttr());
  callee.setPrivate();
  callee.setAllArgAttrs(attrs);
  symbols.insert(callee);
  created.push_back(callee);

  builder.setInsertionPointToStart(callee.addEntryBlock());
  IRMapping mapping;
  mapping.map(arguments, callee.getArguments());
  SizeBuilder sizes(
      builder, loc, shapes,
      callee.getArguments().take_back(shapes.getDeclared().size()));
  for (Value size : captures.sizes)
    mapping.map(size, sizes.build(shapes.lift(size)));
  for (Operation *op : captures.repeated)
    builder.clone(*op, mapping);
  if (body)
    for (Operation &op : body->without_terminator())
      builder.clone(op, mapping);
  func::ReturnOp::create(builder, loc,
                         llvm::map_to_vector(results, [&](Value result) {
                           return mapping.lookup(result);
                         }));
  return callee;
}

/// Result i of `run` takes the place of result `order[i]` of `op`.
void Outliner::replace(Operation *op, ArrayRef<unsigned> order, RunOp run,
                       const Captures &captures) {
  for (auto [index, result] : llvm::zip_equal(order, run.getResults()))
    op->getResult(index).replaceAllUsesWith(result);
  shapes.erase(op);
  for (Operation *repeated : llvm::reverse(captures.repeated))
    if (isOpTriviallyDead(repeated))
      shapes.erase(repeated);
}

LogicalResult Outliner::outlineLoop(Operation *original) {
  if (failed(verifyPassable(original, original->getOperands())))
    return failure();
  FailureOr<RotatedLoop> loop = rotateLoop(original, shapes);
  if (failed(loop))
    return failure();
  scf::WhileOp op = loop->op;
  scf::ConditionOp end = op.getConditionOp();
  if (failed(verifyPassable(op, op.getInits())))
    return failure();

  SmallVector<unsigned> order;
  for (unsigned index : putTensorsFirst(op.getInits())) {
    Value argument = op.getBeforeArguments()[index];
    Value init = op.getInits()[index], next = end.getArgs()[index];
    if (next == argument || next == init) {
      argument.replaceAllUsesWith(init);
      op.getResult(index).replaceAllUsesWith(init);
    } else if (succeeded(requireSameShape(
                   end, next, init,
                   "a tensor that a loop carries must keep its shape"))) {
      order.push_back(index);
    } else {
      return failure();
    }
  }
  Captures captures = findCaptures(op);
  if (failed(verifyPassable(op, captures.passed)))
    return failure();

  SmallVector<Value> results = select(end.getArgs(), order);
  results.push_back(end.getCondition());
  func::FuncOp body = createFunction("loop", op.getBeforeBody(),
                                     select(op.getBeforeArguments(), order),
                                     captures, results, op.getLoc());
  OpBuilder builder(op);
  SmallVector<Value> inits = select(op.getInits(), order);
  unsigned numTensors = llvm::count_if(inits, isTensor);
  for (unsigned index : llvm::seq(numTensors))
    body.setResultAttr(index, attr_names::writes,
                       builder.getI64IntegerAttr(index));
  if (loop->range)
    body.setArgAttr(numTensors, attr_names::range, loop->range);

  SmallVector<Value> inputs(ValueRange(inits).drop_front(numTensors));
  llvm::append_range(inputs, captures.passed);
  auto run = RunOp::create(builder, op.getLoc(), ValueRange(inits).getTypes(),
                           loop->enters, inputs,
                           ValueRange(inits).take_front(numTensors),
                           body.getName(), FlatSymbolRefAttr(), loop->trips);
  replace(op, order, run, captures);
  return success();
}

LogicalResult Outliner::outlineBranch(scf::IfOp op) {
  if (failed(verifyPassable(op, op.getResults())))
    return failure();
  for (auto [index, result] : llvm::enumerate(op.getResults()))
    if (failed(requireSameShape(
            op.elseYield(), op.elseYield().getOperand(index), result,
            "both sides of a branch must give tensors of the same shape")))
      return failure();
  Captures captures = findCaptures(op);
  if (failed(verifyPassable(op, captures.passed)))
    return failure();

  SmallVector<unsigned> order = putTensorsFirst(op.getResults());
  auto outlineSide = [&](StringRef suffix, Block *side) {
    SmallVector<Value> results;
    if (side)
      results = select(side->getTerminator()->getOperands(), order);
    return FlatSymbolRefAttr::get(
        createFunction(suffix, side, {}, captures, results, op.getLoc()));
  };
  FlatSymbolRefAttr first = outlineSide("then", op.thenBlock());
  FlatSymbolRefAttr second = outlineSide("else", op.elseBlock());

  OpBuilder builder(op);
  SmallVector<Value> results = select(op.getResults(), order), outputs;
  for (Value result : llvm::make_filter_range(results, isTensor))
    outputs.push_back(shapes.buildEmpty(builder, op.getLoc(), result,
                                        getPlainType(result.getType())));
  auto run =
      RunOp::create(builder, op.getLoc(), ValueRange(results).getTypes(),
                    op.getCondition(), captures.passed, outputs, first, second);
  replace(op, order, run, captures);
  return success();
}

FailureOr<SmallVector<func::FuncOp>> Outliner::run() {
  if (failed(verifySameOnAllRanks(function)))
    return failure();
  // Rotating a loop copies its test before it, and the test may hold another.
  while (true) {
    auto ops = llvm::to_vector(llvm::make_pointer_range(
        llvm::make_filter_range(function.front(), needsOutlining)));
    if (ops.empty())
      return created;
    for (Operation *op : ops)
      if (isOpTriviallyDead(op))
        shapes.erase(op);
      else if (auto branch = dyn_cast<scf::IfOp>(op);
               failed(branch ? outlineBranch(branch) : outlineLoop(op)))
        return failure();
  }
}

static LogicalResult verifyOutlinable(func::FuncOp function, Operation *first) {
  for (unsigned index : llvm::seq(function.getNumResults()))
    if (function.getResultAttr(index, attr_names::gradientOf))
      return emitError(first->getLoc())
             << "cannot compile '" << first->getName()
             << "' in a joint graph, whose forward and backward must be split "
                "op by op; unroll it, or make the backward a graph of its own";
  WalkResult walk = function.walk([](Operation *op) -> WalkResult {
    auto isControlFlow = llvm::IsaPred<scf::ForOp, scf::WhileOp, scf::IfOp>;
    unsigned depth = 0;
    for (Operation *outer = op; isControlFlow(outer);
         outer = outer->getParentOp())
      ++depth;
    if (depth <= maxDepth || !needsOutlining(*op))
      return success();
    return emitError(op->getLoc())
           << "loops and branches nest more than " << maxDepth << " deep";
  });
  return failure(walk.wasInterrupted() || failed(verifyAllStrictly(function)));
}

static LogicalResult outlineAll(func::FuncOp function, SymbolTable &symbols) {
  auto first = llvm::find_if(function.front(), needsOutlining);
  if (first == function.front().end())
    return success();
  if (!isRegion(function) && failed(verifyOutlinable(function, &*first)))
    return failure();
  FailureOr<SmallVector<func::FuncOp>> created =
      Outliner(function, symbols).run();
  return success(succeeded(created) &&
                 llvm::all_of(*created, [&](func::FuncOp callee) {
                   return succeeded(outlineAll(callee, symbols));
                 }));
}

namespace {
struct OutlinePass : flow::impl::OutlinePassBase<OutlinePass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (auto function : llvm::to_vector(getOperation().getOps<func::FuncOp>()))
      if (function.isPublic() && function.getBody().hasOneBlock() &&
          !function->hasAttr(attr_names::perRank) &&
          failed(outlineAll(function, symbols)))
        return signalPassFailure();
  }
};
} // namespace
