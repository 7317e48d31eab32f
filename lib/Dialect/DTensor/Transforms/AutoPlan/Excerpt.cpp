//===- Excerpt.cpp - A forward with its repeats left out ------------------===//

#include "AutoPlan/Excerpt.h"

#include "Graph.h"
#include "Plan/PlanIndex.h"
#include "SignatureAttrs.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/DTensor/IR/RecomputationAttrs.h"
#include "mlir/IR/PatternMatch.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::dtensor;

func::FuncOp dtensor::getGraph(ModuleOp module) {
  auto functions = module.getOps<func::FuncOp>();
  auto found = llvm::find_if(functions, isGlobalGraph);
  return found == functions.end() ? func::FuncOp() : *found;
}

bool dtensor::isNumber(StringRef name) {
  return !name.empty() && llvm::all_of(name, llvm::isDigit);
}

SmallVector<StringRef> dtensor::getParameterPaths(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  auto function =
      argument ? dyn_cast<func::FuncOp>(argument.getOwner()->getParentOp())
               : nullptr;
  auto paths = function ? function.getArgAttrOfType<ArrayAttr>(
                              argument.getArgNumber(), attr_names::parameter)
                        : nullptr;
  return paths ? llvm::to_vector(paths.getAsValueRange<StringAttr>())
               : SmallVector<StringRef>();
}

/// Erases the interior results that nothing reads, in `block` and below it.
static void eraseUnusedInteriors(Block &block) {
  PatternRewriter rewriter(block.getParentOp()->getContext());
  for (CallOp call : llvm::to_vector(block.getOps<CallOp>()))
    std::ignore = CallOp::canonicalize(call, rewriter);
  for (CallOp call : block.getOps<CallOp>())
    eraseUnusedInteriors(*call.getBody());
}

static LogicalResult eraseBackward(func::FuncOp function,
                                   JointSignature signature) {
  Block &body = function.front();
  Operation *terminator = body.getTerminator();
  BitVector gradients(function.getNumResults());
  gradients.set(signature.numOutputs, gradients.size());
  terminator->eraseOperands(gradients);

  DenseSet<Value> backward(llvm::from_range, signature.getTangents(function));
  SmallVector<Operation *> ops;
  for (Operation &op : body) {
    if (llvm::none_of(getInputs(&op),
                      [&](Value input) { return backward.contains(input); }))
      continue;
    if (&op == terminator)
      return emitError(op.getLoc()) << "an output depends on a tangent";
    backward.insert_range(op.getResults());
    ops.push_back(&op);
  }
  for (Operation *op : llvm::reverse(ops))
    op->erase();
  // What remains of the backward prepares saved values, or checks them.
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
    if (op.use_empty() &&
        (isa<CallOp>(op) ? op.hasAttr(attr_names::recomputation)
                         : op.getNumResults() > 0))
      op.erase();

  BitVector tangents(function.getNumArguments());
  tangents.set(signature.numPrimals,
               signature.numPrimals + signature.numTangents);
  return success(succeeded(function.eraseResults(gradients)) &&
                 succeeded(function.eraseArguments(tangents)));
}

namespace {
/// Leaves out the layers between the first and the last of each kind.
class RepeatFolder {
public:
  RepeatFolder(Excerpt &excerpt, func::FuncOp function, PlanOp plan)
      : excerpt(excerpt), function(function), plan(plan) {}

  void fold(Block &block, double repeats);

private:
  /// All about a layer that its best plan depends on.
  struct Layer {
    std::vector<const void *> kind;
    SetVector<BlockArgument> parameters;
    unsigned numMatrices = 0;
  };

  Layer describe(CallOp layer);

  Excerpt &excerpt;
  func::FuncOp function;
  PlanIndex plan;
};
} // namespace

RepeatFolder::Layer RepeatFolder::describe(CallOp layer) {
  Layer description;
  auto add = [&](auto part) {
    description.kind.push_back(part.getAsOpaquePointer());
  };
  auto addPath = [&](StringRef path) {
    for (StringRef owner = path; owner.size() >= layer.getPath().size();
         owner = splitPath(owner).first)
      llvm::for_each(plan.lookup(owner), add);
    path.consume_front(layer.getPath());
    add(StringAttr::get(layer.getContext(), path));
  };
  add(StringAttr::get(layer.getContext(), splitPath(layer.getPath()).first));
  layer.walk([&](Operation *op) {
    add(op->getName());
    llvm::for_each(op->getResultTypes(), add);
    if (auto call = dyn_cast<CallOp>(op))
      addPath(call.getPath());
    for (Value operand : op->getOperands()) {
      SmallVector<StringRef> paths = getParameterPaths(operand);
      if (paths.empty() ||
          !description.parameters.insert(cast<BlockArgument>(operand)))
        continue;
      unsigned index = cast<BlockArgument>(operand).getArgNumber();
      auto type = dyn_cast<RankedTensorType>(operand.getType());
      description.numMatrices += type && type.getRank() > 1;
      add(operand.getType());
      add(function.getArgAttr(index, attr_names::layout));
      add(BoolAttr::get(op->getContext(), excerpt.arguments[index].isTrained));
      llvm::for_each(paths, addPath);
    }
  });
  return description;
}

void RepeatFolder::fold(Block &block, double repeats) {
  struct Run {
    CallOp first, last;
    SetVector<BlockArgument> parameters, lastParameters;
    double length = 1;
  };
  std::map<std::vector<const void *>, Run> runs;
  DenseMap<Operation *, double> counts;
  for (CallOp call : llvm::to_vector(block.getOps<CallOp>())) {
    counts[call] = 1;
    if (!isNumber(splitPath(call.getPath()).second))
      continue;
    // The best plans for single matmuls in a row alternate.
    Layer layer = describe(call);
    if (layer.numMatrices < 2)
      continue;
    auto [found, isNew] = runs.try_emplace(std::move(layer.kind));
    Run &run = found->second;
    if (isNew) {
      run.first = call;
      run.parameters = layer.parameters;
      continue;
    }
    // Layers may be called again in another order, which must make no cycle.
    if (call.getPath() == run.first.getPath() ||
        call.getPath() == excerpt.getFirstPath(run.first.getPath()) ||
        !excerpt.firsts.try_emplace(call.getPath(), run.first.getPath()).second)
      continue;
    if (run.last) {
      for (auto [kept, left] :
           llvm::zip_equal(run.parameters, run.lastParameters))
        if (kept != left)
          excerpt.arguments[kept.getArgNumber()].repeats +=
              std::exchange(excerpt.arguments[left.getArgNumber()].repeats, 0);
      ++counts[run.first];
      run.last->replaceAllUsesWith(run.first);
      run.last.erase();
    }
    run.last = call;
    run.lastParameters = layer.parameters;
  }
  for (CallOp call : block.getOps<CallOp>()) {
    excerpt.repeats[call.getPath()] = repeats * counts[call];
    fold(*call.getBody(), repeats * counts[call]);
  }
}

FailureOr<Excerpt> Excerpt::create(func::FuncOp graph) {
  FailureOr<JointSignature> signature = getJointSignature(graph);
  if (failed(signature))
    return failure();
  Excerpt excerpt;
  excerpt.module = graph->getParentOfType<ModuleOp>().clone();
  func::FuncOp function = getGraph(*excerpt.module);
  excerpt.arguments.resize(function.getNumArguments());
  for (unsigned index : llvm::seq(function.getNumResults()))
    if (std::optional<unsigned> trained =
            getIndex(function.getResultAttr(index, attr_names::gradientOf)))
      excerpt.hasBackward = excerpt.arguments[*trained].isTrained = true;

  excerpt.unread.resize(signature->numOutputs);
  auto isScalar = [](Value tangent) {
    return cast<ShapedType>(tangent.getType()).getRank() == 0;
  };
  if (llvm::any_of(signature->getTangents(function), isScalar))
    for (BlockArgument tangent : signature->getTangents(function))
      if (auto output = getIndex(function.getArgAttr(tangent.getArgNumber(),
                                                     attr_names::tangentOf)))
        excerpt.unread[*output] =
            !isScalar(tangent) &&
            !function.getResultAttr(*output, attr_names::state);
  function.walk([&](CallOp call) {
    if (call->hasAttr(attr_names::recomputation))
      excerpt.recomputed.insert(call.getPath());
  });
  if (failed(eraseBackward(function, *signature)))
    return failure();
  eraseUnusedInteriors(function.front());

  PlanOp plan = *excerpt.module->getOps<PlanOp>().begin();
  RepeatFolder(excerpt, function, plan).fold(function.front(), 1);
  {
    SignatureAttrs attrs(function);
    for (auto [argument, its] :
         llvm::zip_equal(function.getArguments(), attrs.arguments))
      if (excerpt.arguments[argument.getArgNumber()].repeats == 0 &&
          argument.use_empty())
        its.erase(attr_names::parameter);
  }
  excerpt.modules = findModules(*excerpt.module);
  function.walk([&](Operation *) { ++excerpt.numOps; });
  return excerpt;
}

std::string Excerpt::getFirstPath(StringRef path) const {
  std::string first;
  for (StringRef name : llvm::split(path, '.')) {
    first = joinPath(first, name);
    if (auto found = firsts.find(first); found != firsts.end())
      first = getFirstPath(found->second);
  }
  return first;
}

double Excerpt::getRepeats(Operation *op) const {
  auto found = repeats.find(getModulePath(op->getLoc()).value_or(""));
  return found == repeats.end() ? 1 : found->second;
}

bool Excerpt::isRecomputed(Operation *op) const {
  return recomputed.contains(getModulePath(op->getLoc()).value_or(""));
}

void Excerpt::forgetPositions() {
  Location unknown = UnknownLoc::get(module->getContext());
  module->walk([&](Operation *op) {
    auto call = dyn_cast<CallOp>(op);
    call = call ? call : op->getParentOfType<CallOp>();
    op->setLoc(call ? inModule(unknown, call.getPath()) : unknown);
  });
}
