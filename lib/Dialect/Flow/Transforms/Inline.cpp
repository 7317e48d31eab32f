//===- Inline.cpp - Region functions on buffers as scf ops ----------------===//

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Flow/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::flow {
#define GEN_PASS_DEF_INLINEPASS
#include "dtensor/Dialect/Flow/Transforms/Passes.h.inc"
} // namespace mlir::flow

using namespace mlir;
using namespace mlir::dtensor;
using namespace mlir::flow;

/// Waits for each collective before the next `flow.run`. A region's kernels may
/// poll for their peers, which would starve a collective that is in flight.
static void finishCollectives(Block &body) {
  Operation *nextRun = nullptr;
  DenseMap<Value, Operation *> deadlines;
  for (Operation &op : llvm::reverse(body)) {
    if (isa<RunOp>(op))
      nextRun = &op;
    else if (auto start = dyn_cast<collective::StartOpInterface>(op))
      deadlines[start.getFuture()] = nextRun;
  }
  for (auto wait : llvm::to_vector(body.getOps<collective::WaitOp>()))
    if (Operation *run = deadlines.lookup(wait.getFuture());
        run && run->isBeforeInBlock(wait))
      wait->moveBefore(run);
}

/// Moves the checks of the sizes in `callee` to its start, and returns the last
/// op of them, whose result says whether all have passed. It is null if there
/// are none. Outside a region such checks refuse the run, so the ops after them
/// are not safe without them.
static Operation *gatherSizeChecks(func::FuncOp callee) {
  Shapes shapes(callee);
  OpBuilder builder(callee.getBody());
  SizeBuilder sizes(builder, callee.getLoc(), shapes);
  Value allPass;
  for (auto check : llvm::to_vector(callee.getOps<cf::AssertOp>())) {
    auto compare = check.getArg().getDefiningOp<arith::CmpIOp>();
    if (!compare || !compare.getLhs().getType().isIndex())
      continue;
    AffineExpr lhs = shapes.lift(compare.getLhs());
    AffineExpr rhs = shapes.lift(compare.getRhs());
    if (!Shapes::dependsOnlyOnSizes(lhs) || !Shapes::dependsOnlyOnSizes(rhs))
      continue;
    Value left = sizes.build(lhs), right = sizes.build(rhs);
    Value passes = arith::CmpIOp::create(builder, check.getLoc(),
                                         compare.getPredicate(), left, right);
    cf::AssertOp::create(builder, check.getLoc(), passes, check.getMsg());
    allPass = arith::AndIOp::create(builder, check.getLoc(),
                                    allPass ? allPass : passes, passes);
    shapes.erase(check);
  }
  return allPass ? allPass.getDefiningOp() : nullptr;
}

/// Puts the ops between `condition` and `yield` under that condition. Otherwise
/// `yield` gives zeros, which also ends a loop.
static void guardRest(Operation *condition, Operation *yield) {
  ImplicitLocOpBuilder b(yield->getLoc(), yield);
  auto guard = scf::IfOp::create(b, yield->getOperandTypes(),
                                 condition->getResult(0), /*addThenBlock=*/true,
                                 /*addElseBlock=*/true);
  guard->setAttr(regionAttrName, b.getUnitAttr());
  guard.thenBlock()->getOperations().splice(
      guard.thenBlock()->end(), yield->getBlock()->getOperations(),
      std::next(condition->getIterator()), guard->getIterator());
  b.setInsertionPointToEnd(guard.thenBlock());
  b.clone(*yield);
  b.setInsertionPointToEnd(guard.elseBlock());
  scf::YieldOp::create(
      b, llvm::map_to_vector(yield->getOperandTypes(), [&](Type type) -> Value {
        return arith::ConstantOp::create(b, b.getZeroAttr(type));
      }));
  yield->setOperands(guard.getResults());
}

/// Replaces `alloc` by `buffer`, which has as many elements.
static void placeIn(memref::AllocOp alloc, Value buffer) {
  MemRefType type = alloc.getType();
  if (type != buffer.getType() || !type.hasStaticShape()) {
    ImplicitLocOpBuilder b(alloc.getLoc(), alloc);
    SmallVector<OpFoldResult> sizes = alloc.getMixedSizes();
    SmallVector<OpFoldResult> strides(sizes.size());
    SmallVector<int64_t> known = type.getStridesAndOffset().first;
    Value step = arith::ConstantIndexOp::create(b, 1);
    for (size_t dim : llvm::reverse(llvm::seq(sizes.size()))) {
      strides[dim] = ShapedType::isStatic(known[dim])
                         ? OpFoldResult(b.getIndexAttr(known[dim]))
                         : step;
      step = arith::MulIOp::create(
          b, step, getValueOrCreateConstantIndexOp(b, b.getLoc(), sizes[dim]));
    }
    buffer = memref::ReinterpretCastOp::create(
        b, type, buffer, b.getIndexAttr(0), sizes, strides);
  }
  alloc.replaceAllUsesWith(buffer);
  alloc.erase();
}

/// Moves the body of `callee` into the empty `block`, with these `arguments`,
/// and erases the function. The block yields its scalar results.
static void moveBody(func::FuncOp callee, RunOp run, ValueRange arguments,
                     Block *block) {
  Operation *sizesFit = gatherSizeChecks(callee);
  Block &body = callee.front();
  ImplicitLocOpBuilder b(run.getLoc(), callee.getBody());
  for (auto [argument, value] : llvm::zip_equal(body.getArguments(), arguments))
    argument.replaceAllUsesWith(
        value.getType() == argument.getType()
            ? value
            : memref::CastOp::create(b, argument.getType(), value));

  Operation *end = body.getTerminator();
  b.setInsertionPoint(end);
  for (auto [index, output] : llvm::enumerate(run.getOutputs())) {
    Value result = end->getOperand(index);
    if (!run.isLoop() || callee.getResultAttr(index, inPlaceAttrName))
      placeIn(getWholeAllocation(result), output);
    else
      linalg::CopyOp::create(b, result, output);
  }
  // These would copy a buffer to itself.
  for (Operation &op : llvm::make_early_inc_range(body))
    if (op.hasAttr(inPlaceAttrName) && op.use_empty())
      op.erase();
  normalizeLinalgOps(callee);

  auto yield = scf::YieldOp::create(
      b, end->getOperands().drop_front(run.getOutputs().size()));
  end->erase();
  if (sizesFit)
    guardRest(sizesFit, yield);
  block->getOperations().splice(block->end(), body.getOperations());
  callee.erase();
}

static LogicalResult verifyOnBuffers(RunOp run, func::FuncOp callee) {
  auto fits = [](Type given, Type taken) {
    auto buffer = dyn_cast<MemRefType>(given);
    return buffer ? buffer.getLayout().isIdentity() &&
                        memref::CastOp::areCastCompatible(given, taken)
                  : !isa<ShapedType>(given);
  };
  SmallVector<Value> arguments = run.getArguments();
  bool isRight = llvm::all_of(
      llvm::zip(ValueRange(arguments).getTypes(), callee.getArgumentTypes()),
      [&](auto pair) { return std::apply(fits, pair); });
  DenseSet<Operation *> allocations;
  for (auto [output, result] : llvm::zip(
           run.getOutputs(), callee.front().getTerminator()->getOperands())) {
    memref::AllocOp alloc = getWholeAllocation(result);
    isRight &= fits(output.getType(), result.getType()) && alloc &&
               alloc.getType().getLayout().isIdentity() &&
               allocations.insert(alloc).second;
  }
  if (isRight)
    return success();
  return run.emitOpError("needs dense buffers that fit its functions; run "
                         "--dtensor-bufferize first");
}

static LogicalResult inlineAll(func::FuncOp function, SymbolTable &symbols) {
  if (failed(verifyStraightLine(function)))
    return failure();
  finishCollectives(function.front());
  for (RunOp run : llvm::to_vector(function.getOps<RunOp>())) {
    SmallVector<func::FuncOp, 2> callees;
    for (StringAttr name : run.getCallees()) {
      auto callee = callees.emplace_back(symbols.lookup<func::FuncOp>(name));
      if (failed(verifyOnBuffers(run, callee)) ||
          failed(inlineAll(callee, symbols)))
        return failure();
    }
    SmallVector<Value> arguments = run.getArguments();
    llvm::append_range(
        arguments, function.getArguments().take_back(getNumSizes(function)));

    ImplicitLocOpBuilder b(run.getLoc(), run);
    Operation *inlined = nullptr;
    if (run.isLoop()) {
      SmallVector<Value> inits(run.getInputs().take_front(run.getNumResults()));
      inits.push_back(run.getCondition());
      auto loop = scf::WhileOp::create(
          b, run.getResultTypes(), inits,
          [](OpBuilder &test, Location loc, ValueRange state) {
            scf::ConditionOp::create(test, loc, state.back(),
                                     state.drop_back());
          },
          /*afterBuilder=*/nullptr);
      llvm::copy(loop.getAfterArguments(),
                 arguments.begin() + std::ssize(run.getOutputs()));
      moveBody(callees.front(), run, arguments, loop.getAfterBody());
      inlined = loop;
    } else {
      auto branch = scf::IfOp::create(b, run.getResultTypes(),
                                      run.getCondition(), /*addThenBlock=*/true,
                                      /*addElseBlock=*/true);
      moveBody(callees.front(), run, arguments, branch.thenBlock());
      moveBody(callees.back(), run, arguments, branch.elseBlock());
      inlined = branch;
    }
    inlined->setAttr(regionAttrName, b.getUnitAttr());
    run.replaceAllUsesWith(inlined);
    run.erase();
  }
  return success();
}

namespace {
struct InlinePass : flow::impl::InlinePassBase<InlinePass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!containsRun(module) &&
        llvm::none_of(module.getOps<func::FuncOp>(), isRegion))
      return markAllAnalysesPreserved();
    if (failed(verifyNesting(module)))
      return signalPassFailure();
    SymbolTable symbols(module);
    for (auto function : llvm::filter_to_vector(module.getOps<func::FuncOp>(),
                                                std::not_fn(isRegion)))
      if (containsRun(function) && failed(inlineAll(function, symbols)))
        return signalPassFailure();
    // The rest belong to loops and branches whose results nothing has used.
    for (auto unused :
         llvm::filter_to_vector(module.getOps<func::FuncOp>(), isRegion))
      unused.erase();
  }
};
} // namespace
