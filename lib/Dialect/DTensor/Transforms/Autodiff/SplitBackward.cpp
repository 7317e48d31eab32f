//===- SplitBackward.cpp - A joint graph as a forward and a backward ------===//
//
// A joint graph computes a model's outputs and its gradients in one function,
// so that propagation sees both. This pass splits it in two:
//
//   joint(x, w, dy):      h = matmul(x, w)   y = tanh(h)
//                         dh = dy * (1 - y * y)
//                         return y, matmul(x^T, dh)
//
//   forward(x, w):        return y, y           the second is dtensor.saved
//   backward(x, y, dy):   return matmul(x^T, dh)       x is dtensor.primal
//
// The forward is every op that the outputs depend on, and the backward is every
// other op that the gradients depend on. A forward value that the backward
// reads is saved as an extra result, unless it is an argument that the forward
// does not overwrite, or Recomputation.h chooses to compute it again.
//
// A result marked `dtensor.deferred` is split off like a gradient. The entry
// "deferred" is the backward with those results in place of the gradients.
//
//===----------------------------------------------------------------------===//

#include "Autodiff/AbsentTangents.h"
#include "Autodiff/Recomputation.h"
#include "Graph.h"
#include "SignatureAttrs.h"
#include "dtensor/Dialect/DTensor/IR/DeferralAttrs.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SPLITBACKWARDPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {
/// Copies the backward out of a joint graph, and trims the original function
/// down to the forward.
class Splitter {
public:
  Splitter(func::FuncOp joint, JointSignature signature, Shapes &shapes)
      : joint(joint), signature(signature), shapes(shapes), builder(joint),
        terminator(joint.front().getTerminator()) {}

  FailureOr<func::FuncOp> run(bool recomputes, bool wantsDeferred);

private:
  LogicalResult findForwardOps();
  bool isTangent(Value value) const {
    auto argument = dyn_cast<BlockArgument>(value);
    return argument && argument.getArgNumber() >= signature.numPrimals &&
           argument.getArgNumber() <
               signature.numPrimals + signature.numTangents;
  }
  bool isSize(Value value) {
    return llvm::is_contained(shapes.getArguments(), value);
  }
  SetVector<Value> findBackwardOps(SmallVector<Value> needed,
                                   const DenseSet<Operation *> &recomputed);
  void import(Value value);
  void cloneWithInputs(Operation *root);
  void leaveOutDeferred();
  LogicalResult trimToForward();

  func::FuncOp joint, backward;
  JointSignature signature;
  Shapes &shapes;
  OpBuilder builder;
  Operation *terminator;
  DenseSet<Operation *> forwardOps, backwardOps;
  DenseSet<unsigned> written;
  /// The deferred results, and the values that they are computed from.
  SmallVector<unsigned> deferred;
  SetVector<Value> readByDeferred;
  IRMapping imported;
  SmallVector<Value> saved;
  SmallVector<DictionaryAttr> argumentAttrs;
};
} // namespace

LogicalResult Splitter::findForwardOps() {
  SmallVector<Value> needed;
  for (unsigned index : llvm::seq(signature.numOutputs)) {
    OpOperand &result = terminator->getOpOperand(index);
    if (!joint.getResultAttr(index, attr_names::deferred)) {
      needed.push_back(result.get());
      continue;
    }
    if (!isPlaced(skipToLocal(result).get().getType()) ||
        joint.getResultAttr(index, attr_names::writes))
      return terminator->emitError()
             << "result " << index
             << " cannot be deferred, since it is no new tensor";
    deferred.push_back(index);
  }
  for (Operation &op : joint.front())
    if (op.removeAttr(savesInputAttrName) && op.getNumOperands() > 0)
      needed.push_back(op.getOperand(0));
  while (!needed.empty()) {
    Value value = needed.pop_back_val();
    if (isTangent(value))
      return emitError(value.getLoc())
             << "a result that is not a gradient depends on a tangent";
    Operation *op = value.getDefiningOp();
    if (!op || !forwardOps.insert(op).second)
      continue;
    llvm::append_range(needed, getInputs(op));
    // A local shard's type does not give its global shape, so it cannot be
    // saved. Keep its `from_local` in the forward, and save that.
    if (isa<LocalMapOp>(op))
      forwardOps.insert_range(
          llvm::make_filter_range(op->getUsers(), llvm::IsaPred<FromLocalOp>));
  }
  return success();
}

/// Sets `backwardOps` to the ops that compute `needed`. Returns the arguments
/// and the forward's values that those ops read.
SetVector<Value>
Splitter::findBackwardOps(SmallVector<Value> needed,
                          const DenseSet<Operation *> &recomputed) {
  SetVector<Value> given;
  backwardOps.clear();
  while (!needed.empty()) {
    Value value = needed.pop_back_val();
    Operation *op = value.getDefiningOp();
    if (isSize(value))
      continue;
    if (!op || (forwardOps.contains(op) && !isAlwaysRepeated(op) &&
                !recomputed.contains(op)))
      given.insert(value);
    else if (backwardOps.insert(op).second)
      llvm::append_range(needed, getInputs(op));
  }
  return given;
}

/// Clones `root` into the backward, preceded by the ops that it depends on and
/// that are not there yet. A recomputed value is thus built just before its
/// first use, and takes no memory until then.
void Splitter::cloneWithInputs(Operation *root) {
  SetVector<Operation *> missing;
  missing.insert(root);
  for (size_t next = 0; next < missing.size(); ++next)
    for (Value input : getInputs(missing[next]))
      if (!imported.contains(input))
        missing.insert(input.getDefiningOp());
  auto ops = missing.takeVector();
  llvm::sort(ops,
             [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  for (Operation *op : ops)
    builder.clone(*op, imported);
}

/// Makes `value` an argument of the backward.
void Splitter::import(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  NamedAttrList attrs;
  if (isTangent(value) || isSize(value)) {
    attrs = joint.getArgAttrDict(argument.getArgNumber());
  } else if (argument && !written.contains(argument.getArgNumber())) {
    attrs = joint.getArgAttrDict(argument.getArgNumber());
    attrs.set(attr_names::primal,
              builder.getI64IntegerAttr(argument.getArgNumber()));
  } else {
    attrs.set(attr_names::saved,
              builder.getI64IntegerAttr(signature.numOutputs + saved.size()));
    saved.push_back(value);
  }
  if (auto type = dyn_cast<RankedTensorType>(value.getType());
      type && isGlobal(type) && !type.hasStaticShape())
    attrs.set(attr_names::shape, shapes.getShapeAttr(shapes.getShape(value)));
  argumentAttrs.push_back(attrs.getDictionary(builder.getContext()));
  imported.map(value,
               backward.front().addArgument(value.getType(), value.getLoc()));
}

/// Makes the forward return an empty tensor for each deferred result, and marks
/// the arguments and the saved values that those results are computed from.
void Splitter::leaveOutDeferred() {
  builder.setInsertionPoint(terminator);
  for (unsigned index : deferred) {
    OpOperand &result = terminator->getOpOperand(index);
    Value whole = skipToLocal(result).get();
    auto type = cast<RankedTensorType>(whole.getType());
    auto shape = shapes.buildShape(builder, whole.getLoc(), whole);
    shape.push_back(builder.getIndexAttr(0));
    result.set(tensor::EmptyOp::create(builder, whole.getLoc(), shape,
                                       type.getElementType(),
                                       type.getEncoding()));
  }
  updateSignature(joint);
  SignatureAttrs attrs(joint);
  for (unsigned index : deferred)
    attrs.results[index].erase(attr_names::shape);
  for (Value value : readByDeferred)
    if (auto *found = llvm::find(saved, value); found != saved.end())
      attrs.results[signature.numOutputs + (found - saved.begin())].set(
          attr_names::deferred, builder.getUnitAttr());
    else
      attrs.arguments[cast<BlockArgument>(value).getArgNumber()].set(
          attr_names::deferred, builder.getUnitAttr());
}

LogicalResult Splitter::trimToForward() {
  BitVector gradients(joint.getNumResults());
  gradients.set(signature.numOutputs, gradients.size());
  terminator->eraseOperands(gradients);
  if (failed(joint.eraseResults(gradients)))
    return failure();
  terminator->insertOperands(terminator->getNumOperands(), saved);
  SmallVector<DictionaryAttr> savedAttrs;
  for (size_t index : llvm::seq(saved.size()))
    savedAttrs.push_back(builder.getDictionaryAttr(builder.getNamedAttr(
        attr_names::saved,
        builder.getI64IntegerAttr(signature.numOutputs + index))));
  if (failed(joint.insertResults(
          SmallVector<unsigned>(saved.size(), joint.getNumResults()),
          ValueRange(saved).getTypes(), savedAttrs)))
    return failure();

  if (!deferred.empty())
    leaveOutDeferred();

  // Erase the ops that belong to the backward or depend on a tangent. Other
  // unused ops stay, since they may have effects, as a check does.
  DenseSet<Operation *> afterTangents;
  for (Operation &op : joint.front())
    if (llvm::any_of(getInputs(&op), [&](Value input) {
          return isTangent(input) ||
                 afterTangents.contains(input.getDefiningOp());
        }))
      afterTangents.insert(&op);
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(joint.front())))
    if (!forwardOps.contains(&op) && op.use_empty() &&
        (afterTangents.contains(&op) || backwardOps.contains(&op)))
      op.erase();

  BitVector tangents(joint.getNumArguments());
  tangents.set(signature.numPrimals,
               signature.numPrimals + signature.numTangents);
  return joint.eraseArguments(tangents);
}

FailureOr<func::FuncOp> Splitter::run(bool recomputes, bool wantsDeferred) {
  if (failed(findForwardOps()))
    return failure();
  if (wantsDeferred && deferred.empty())
    return joint.emitError("no result is deferred");
  builder.setInsertionPointAfter(joint);
  backward = func::FuncOp::create(builder, joint.getLoc(), "backward",
                                  builder.getFunctionType({}, {}));
  builder.setInsertionPointToStart(backward.addEntryBlock());

  auto getResult = [&](unsigned index) {
    return terminator->getOperand(index);
  };
  SmallVector<unsigned> gradients =
      llvm::to_vector(llvm::seq(signature.numOutputs, joint.getNumResults()));
  SmallVector<Value> needed = llvm::map_to_vector(gradients, getResult);
  llvm::append_range(needed, llvm::map_range(deferred, getResult));
  // The forward and the backward may each be run alone, so both check the
  // sizes.
  SmallVector<Operation *> checks;
  for (auto check : joint.getOps<cf::AssertOp>()) {
    auto compare = check.getArg().getDefiningOp<arith::CmpIOp>();
    if (!compare || !llvm::all_of(compare->getOperands(), [&](Value operand) {
          return Shapes::dependsOnlyOnSizes(shapes.lift(operand));
        }))
      continue;
    checks.push_back(check);
    needed.push_back(compare);
  }
  forwardOps.insert_range(checks);
  SetVector<Value> given = findBackwardOps(needed, {});
  DenseSet<Operation *> recomputed;
  if (recomputes)
    recomputed = chooseRecomputed(joint, shapes, given, backwardOps);
  readByDeferred =
      findBackwardOps(llvm::map_to_vector(deferred, getResult), recomputed);
  if (llvm::any_of(readByDeferred,
                   [&](Value value) { return isTangent(value); }))
    return terminator->emitError("a deferred result depends on a tangent");
  given = findBackwardOps(needed, recomputed);

  for (unsigned index : llvm::seq(signature.numOutputs))
    if (auto tied = getIndex(joint.getResultAttr(index, attr_names::writes)))
      written.insert(*tied);
  for (Value value : given)
    import(value);
  for (Value size : shapes.getArguments())
    import(size);
  backward->setDiscardableAttrs(joint->getDiscardableAttrDictionary());
  backward->setAttr(attr_names::backward, builder.getUnitAttr());
  for (Operation *check : checks)
    cloneWithInputs(check);
  for (Operation &op : joint.front())
    if (backwardOps.contains(&op) && !forwardOps.contains(&op))
      cloneWithInputs(&op);
  SmallVector<Value> results;
  SmallVector<DictionaryAttr> resultAttrs;
  for (unsigned index : wantsDeferred ? deferred : gradients) {
    Value result = getResult(index);
    if (!imported.contains(result))
      cloneWithInputs(result.getDefiningOp());
    results.push_back(imported.lookup(result));
    resultAttrs.push_back(joint.getResultAttrDict(index));
  }
  func::ReturnOp::create(builder, terminator->getLoc(), results);
  updateSignature(backward);
  backward.setAllArgAttrs(argumentAttrs);
  backward.setAllResultAttrs(resultAttrs);

  if (failed(trimToForward()) || failed(dropAbsentTangents(backward)))
    return failure();
  return backward;
}

namespace {
struct SplitBackwardPass
    : dtensor::impl::SplitBackwardPassBase<SplitBackwardPass> {
  using Base::Base;

  LogicalResult split(func::FuncOp function, SymbolTable &symbols) {
    FailureOr<JointSignature> signature = getJointSignature(function);
    if (failed(signature))
      return failure();
    if (signature->numTangents == 0 &&
        signature->numOutputs == function.getNumResults())
      return success();
    Shapes shapes(function);
    if (failed(verifyPlaced(function, shapes)))
      return failure();
    readOutputsTransposed(function);
    FailureOr<func::FuncOp> backward = Splitter(function, *signature, shapes)
                                           .run(recompute, entry == "deferred");
    if (failed(backward))
      return failure();
    symbols.insert(*backward);
    return success();
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!llvm::is_contained({"", "forward", "backward", "deferred"},
                            entry.getValue())) {
      emitError(module.getLoc())
          << "the entry is 'forward', 'backward' or 'deferred', not '" << entry
          << "'";
      return signalPassFailure();
    }
    SymbolTable symbols(module);
    for (func::FuncOp function : llvm::to_vector(module.getOps<func::FuncOp>()))
      if (isGlobalGraph(function) && failed(split(function, symbols)))
        return signalPassFailure();
    if (entry.empty())
      return;

    bool wantsBackward = entry != "forward", isFound = false;
    for (func::FuncOp function :
         llvm::make_early_inc_range(module.getOps<func::FuncOp>())) {
      if (function->hasAttr(attr_names::backward) == wantsBackward)
        isFound = true;
      else if (function.isPublic())
        function.erase();
    }
    if (wantsBackward && !isFound) {
      emitError(module.getLoc())
          << "there is no backward: no result has 'dtensor.gradient_of'";
      signalPassFailure();
    }
  }
};
} // namespace
