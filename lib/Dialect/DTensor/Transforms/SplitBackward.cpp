//===- SplitBackward.cpp - A joint graph as a forward and a backward ------===//

#include "Graph.h"
#include "Recomputation.h"
#include "Rules.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SPLITBACKWARDPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

//===----------------------------------------------------------------------===//
// Gradients that did not arrive
//===----------------------------------------------------------------------===//

static bool isZeroFill(Value value) {
  auto fill = value.getDefiningOp<linalg::FillOp>();
  return fill && (matchPattern(fill.value(), m_AnyZeroFloat()) ||
                  matchPattern(fill.value(), m_Zero()));
}

/// Whether `op`, which no tangent that arrived feeds, gives no gradient. A
/// backward is linear in its tangents, even through ops that do not show it.
static bool givesAbsent(Operation *op, const DenseSet<Value> &absent,
                        Shapes &shapes) {
  // A piece cannot be filled with zeros, so it is absent only with its whole.
  if (isa<ToLocalOp>(op))
    return false;
  auto isAbsent = [&](Value value) {
    auto piece = value.getDefiningOp<ToLocalOp>();
    return absent.contains(piece ? piece->getOperand(0) : value);
  };
  if (llvm::none_of(getInputs(op), isAbsent))
    return false;
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  if (!rule || !rule->isLinear)
    return true;

  // A custom derivative may add a term that no tangent scales.
  llvm::SmallBitVector read(rule->operands.size()), zeros = read;
  for (auto [index, operand] : llvm::enumerate(rule->operands)) {
    Value value = operand.use->get();
    read[index] = operand.isRead;
    zeros[index] = operand.isRead && (isAbsent(value) || isZeroFill(value));
  }
  return zeros == read || !rule->isLinear(Reduction::Sum, read);
}

/// If `op` only adds an absent gradient to another, that other one.
static Value getOnlyTerm(Operation *op, const DenseSet<Value> &absent) {
  auto sum = dyn_cast<linalg::GenericOp>(op);
  if (!sum || sum.getNumDpsInputs() != 2 ||
      !linalg::isaElemwiseSingleBinaryOpInterface(sum) ||
      !isa<arith::AddFOp>(sum.getBody()->front()))
    return nullptr;
  for (auto [term, other] : {std::pair(0, 1), std::pair(1, 0)})
    if (Value kept = sum.getInputs()[term];
        absent.contains(sum.getInputs()[other]) &&
        kept.getType() == sum.getResult(0).getType())
      return kept;
  return nullptr;
}

/// Drops the absent tangents, all that they alone feed, and unused arguments.
static LogicalResult dropAbsentTangents(func::FuncOp backward) {
  Block &body = backward.front();
  Shapes shapes(backward);
  DenseSet<Value> absent, arrived;
  for (BlockArgument argument : body.getArguments()) {
    unsigned index = argument.getArgNumber();
    if (backward.getArgAttr(index, attr_names::absent))
      absent.insert(argument);
    else if (backward.getArgAttr(index, attr_names::tangentOf))
      arrived.insert(argument);
  }
  for (Operation &op : body.without_terminator()) {
    if (Value term = getOnlyTerm(&op, absent))
      op.getResult(0).replaceAllUsesWith(term);
    else if (llvm::any_of(getInputs(&op),
                          [&](Value input) { return arrived.contains(input); }))
      arrived.insert_range(op.getResults());
    else if (givesAbsent(&op, absent, shapes))
      absent.insert_range(op.getResults());
  }

  Operation *terminator = body.getTerminator();
  BitVector zeroResults;
  for (Value gradient : terminator->getOperands())
    zeroResults.push_back(absent.contains(gradient));
  terminator->eraseOperands(zeroResults);
  if (failed(backward.eraseResults(zeroResults)))
    return failure();

  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body))) {
    if (!isa<func::ReturnOp, cf::AssertOp>(op) && op.use_empty()) {
      shapes.erase(&op);
      continue;
    }
    OpBuilder builder(&op);
    for (Value input : getInputs(&op)) {
      if (!absent.contains(input))
        continue;
      auto type = cast<RankedTensorType>(input.getType());
      Location loc = op.getLoc();
      Value zero = arith::ConstantOp::create(
          builder, loc, builder.getZeroAttr(type.getElementType()));
      Value empty = shapes.buildEmpty(builder, loc, input, type);
      input.replaceUsesWithIf(
          linalg::FillOp::create(builder, loc, zero, empty).result(),
          [&](OpOperand &use) { return op.isAncestor(use.getOwner()); });
    }
  }
  BitVector unused;
  for (BlockArgument argument : body.getArguments())
    unused.push_back(argument.use_empty() &&
                     !llvm::is_contained(shapes.getArguments(), argument));
  return backward.eraseArguments(unused);
}

//===----------------------------------------------------------------------===//
// Splitting
//===----------------------------------------------------------------------===//

namespace {
/// Copies the backward out of a joint graph, which is left as the forward.
class Splitter {
public:
  Splitter(func::FuncOp joint, JointSignature signature, Shapes &shapes)
      : joint(joint), signature(signature), shapes(shapes), builder(joint),
        terminator(joint.front().getTerminator()) {}

  FailureOr<func::FuncOp> run(bool recomputes);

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
  LogicalResult trimToForward();

  func::FuncOp joint, backward;
  JointSignature signature;
  Shapes &shapes;
  OpBuilder builder;
  Operation *terminator;
  DenseSet<Operation *> forwardOps, backwardOps;
  DenseSet<unsigned> written;
  IRMapping imported;
  SmallVector<Value> saved;
  SmallVector<DictionaryAttr> argumentAttrs;
};
} // namespace

LogicalResult Splitter::findForwardOps() {
  SmallVector<Value> needed(
      terminator->getOperands().take_front(signature.numOutputs));
  while (!needed.empty()) {
    Value value = needed.pop_back_val();
    if (isTangent(value))
      return emitError(value.getLoc())
             << "a result that is not a gradient depends on a tangent";
    Operation *op = value.getDefiningOp();
    if (!op || !forwardOps.insert(op).second)
      continue;
    llvm::append_range(needed, getInputs(op));
    // Only a placed tensor says its global shape, so no piece is saved.
    if (isa<LocalMapOp>(op))
      forwardOps.insert_range(
          llvm::make_filter_range(op->getUsers(), llvm::IsaPred<FromLocalOp>));
  }
  return success();
}

/// Sets `backwardOps` to those that compute `needed`, and gives what they read
/// of the forward and of the arguments.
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

/// Copies `root` to the backward, after those of its inputs that are not there
/// yet. What is run again thus takes memory only from its first use on.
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

  // An op that neither side needs stays only for its effects, such as a check.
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

FailureOr<func::FuncOp> Splitter::run(bool recomputes) {
  if (failed(findForwardOps()))
    return failure();
  builder.setInsertionPointAfter(joint);
  backward = func::FuncOp::create(builder, joint.getLoc(), "backward",
                                  builder.getFunctionType({}, {}));
  builder.setInsertionPointToStart(backward.addEntryBlock());

  ValueRange gradients =
      terminator->getOperands().drop_front(signature.numOutputs);
  SmallVector<Value> needed(gradients);
  // Either half may be run alone, so each checks the sizes.
  SmallVector<Operation *> checks;
  for (auto check : joint.getOps<cf::AssertOp>()) {
    auto compare = check.getArg().getDefiningOp<arith::CmpIOp>();
    if (!compare || !llvm::all_of(compare->getOperands(), [&](Value operand) {
          return Shapes::isExplained(shapes.lift(operand));
        }))
      continue;
    checks.push_back(check);
    needed.push_back(compare);
  }
  forwardOps.insert_range(checks);
  SetVector<Value> given = findBackwardOps(needed, {});
  if (recomputes)
    given = findBackwardOps(
        needed, chooseRecomputed(joint, shapes, given, backwardOps));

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
  for (Value gradient : gradients)
    if (!imported.contains(gradient))
      cloneWithInputs(gradient.getDefiningOp());
  func::ReturnOp::create(builder, terminator->getLoc(),
                         llvm::map_to_vector(gradients, [&](Value gradient) {
                           return imported.lookup(gradient);
                         }));
  updateSignature(backward);
  backward.setAllArgAttrs(argumentAttrs);
  SmallVector<DictionaryAttr> resultAttrs;
  joint.getAllResultAttrs(resultAttrs);
  backward.setAllResultAttrs(
      ArrayRef(resultAttrs).drop_front(signature.numOutputs));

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
    FailureOr<func::FuncOp> backward =
        Splitter(function, *signature, shapes).run(recompute);
    if (failed(backward))
      return failure();
    symbols.insert(*backward);
    return success();
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!llvm::is_contained({"", "forward", "backward"}, entry.getValue())) {
      emitError(module.getLoc())
          << "the entry is 'forward' or 'backward', not '" << entry << "'";
      return signalPassFailure();
    }
    SymbolTable symbols(module);
    for (func::FuncOp function : llvm::to_vector(module.getOps<func::FuncOp>()))
      if (isGlobalGraph(function) && failed(split(function, symbols)))
        return signalPassFailure();
    if (entry.empty())
      return;

    bool wantsBackward = entry == "backward", isFound = false;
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
