//===- Recomputation.cpp - What a backward recomputes ---------------------===//

#include "Autodiff/Recomputation.h"

#include "Graph.h"
#include "Rules/Matmuls.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;

/// The longest chain of ops from a saved value to a recomputed one. With no
/// limit, a backward could begin by recomputing a whole residual stream.
static constexpr unsigned maxDepth = 10;
/// An op with a longer body, such as a random number generator, costs more to
/// recompute than to save.
static constexpr size_t maxBodyOps = 24;
/// A gather needs no memory if it is fused into its user, unless it is saved.
/// So it is recomputed even if its indices add this share to what is saved.
static constexpr double indexAllowance = 0.125;

static int64_t countShards(Type placed) {
  MeshShape mesh = getLayoutAttr(placed).getMesh().getShape();
  int64_t count = 1;
  for (const DimSplit &split : getLayout(placed).dims)
    count *= groupSize(mesh, split.axes);
  return count;
}

static bool transposesAttention(Operation *op) {
  auto generic = dyn_cast<linalg::GenericOp>(op);
  return generic && linalg::isaTransposeOpInterface(generic) &&
         op->getOperand(0).getDefiningOp<compute::AttentionOp>();
}

void dtensor::readOutputsTransposed(func::FuncOp joint) {
  for (auto attention : joint.getOps<compute::AttentionOp>()) {
    OpResult output = attention->getResult(0);
    auto others = llvm::filter_to_vector(output.getUsers(), [](Operation *op) {
      return !isa<compute::AttentionBackwardOp>(op);
    });
    if (others.size() != 1 || output.hasOneUse() ||
        !transposesAttention(others.front()) ||
        llvm::any_of(output.getUsers(), [&](Operation *user) {
          return user->isBeforeInBlock(others.front());
        }))
      continue;
    auto transpose = cast<linalg::GenericOp>(others.front());
    OpBuilder builder(transpose->getNextNode());
    auto inverse = cast<linalg::GenericOp>(builder.clone(*transpose));
    inverse.setIndexingMapsAttr(builder.getAffineMapArrayAttr(
        llvm::to_vector(llvm::reverse(transpose.getIndexingMapsArray()))));
    inverse.getResult(0).setType(output.getType());
    output.replaceAllUsesExcept(inverse.getResult(0), transpose);
    inverse->setOperands(
        {transpose.getResult(0), attention.getTiedOpOperand(output)->get()});
  }
}

bool dtensor::isAlwaysRepeated(Operation *op) {
  if (transposesAttention(op) && op->getOperand(0).hasOneUse())
    return false;
  if (auto redistribute = dyn_cast<RedistributeOp>(op))
    return countShards(redistribute.getType()) <
           countShards(redistribute.getInput().getType());
  // A transpose or a broadcast.
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return generic.getNumReductionLoops() == 0 &&
           llvm::hasSingleElement(*generic.getBody());
  return isa<ToLocalOp, tensor::EmptyOp, linalg::FillOp,
             tensor::CollapseShapeOp, tensor::ExpandShapeOp, tensor::CastOp>(
             op) ||
         !llvm::all_of(op->getResultTypes(), isPlaced);
}

static bool isCheap(Operation *op) {
  if (op->getNumResults() != 1 || !isMemoryEffectFree(op))
    return false;
  if (auto loops = dyn_cast<linalg::LinalgOp>(op))
    return loops.getNumReductionLoops() == 0 &&
           loops.getBlock()->getOperations().size() <= maxBodyOps;
  return op->hasTrait<OpTrait::Elementwise>() ||
         isa<tensor::ExtractSliceOp>(op);
}

static bool isGather(Operation *op) {
  auto generic = dyn_cast<linalg::GenericOp>(op);
  return generic && !generic.getOps<tensor::ExtractOp>().empty();
}

/// The tensors that `op` reads, leaving out destinations that only provide a
/// shape.
static SmallVector<Value> getTensorInputs(Operation *op) {
  return llvm::filter_to_vector(getInputs(op), [](Value input) {
    return isPlaced(input.getType()) && !input.getDefiningOp<tensor::EmptyOp>();
  });
}

namespace {
/// Decides, for each value that the backward needs, whether to save it or to
/// recompute it from other values. It is greedy: it takes the values in program
/// order, and looks at most `maxDepth` ops back from each.
class Chooser {
public:
  Chooser(Shapes &shapes, const DenseSet<Operation *> &run)
      : shapes(shapes), run(run) {}

  void addAvailable(Value value) { depths[value] = 0; }
  /// Saves `whole` in place of its slices, if they take as many bytes. Saving
  /// them would also copy them.
  void mergeSlices(Value whole);
  void decide(Value saved) {
    choices.clear();
    weigh(saved, maxDepth);
    commit(saved);
  }

  DenseSet<Operation *> recomputed;

private:
  struct Choice {
    /// How many more bytes a rank must save to have the value.
    double bytes;
    bool isComputed;
  };

  double getBytes(Value tensor);
  /// Returns the fewest extra bytes that make `tensor` available, and records
  /// how in `choices`.
  double weigh(Value tensor, unsigned depthLeft);
  /// Adopts the recorded choice for `tensor`, and returns its depth.
  unsigned commit(Value tensor);

  Shapes &shapes;
  const DenseSet<Operation *> &run;
  /// The values that the backward already has, each with the number of ops
  /// between it and the saved values.
  DenseMap<Value, unsigned> depths;
  /// The cheapest way to get each value that the current decision has examined.
  DenseMap<Value, Choice> choices;
};
} // namespace

double Chooser::getBytes(Value tensor) {
  auto bytes =
      static_cast<double>(getElementBytes(getElementTypeOrSelf(tensor)));
  for (int64_t size : shapes.getTypicalShape(tensor))
    bytes *= static_cast<double>(size);
  return bytes / static_cast<double>(countShards(tensor.getType()));
}

double Chooser::weigh(Value tensor, unsigned depthLeft) {
  constexpr double impossible = std::numeric_limits<double>::infinity();
  if (auto found = depths.find(tensor); found != depths.end())
    return found->second <= depthLeft ? 0 : impossible;
  if (auto found = choices.find(tensor); found != choices.end())
    return found->second.bytes;

  Operation *op = tensor.getDefiningOp();
  bool isRepeated = op && isAlwaysRepeated(op);
  Choice best = {isRepeated ? impossible : getBytes(tensor), false};
  // Repeat a gather only if the backward runs it anyway, or would if the weight
  // of a matmul that reads it were not frozen.
  bool canCompute = isRepeated
                        ? !isa<RedistributeOp>(op) || run.contains(op) ||
                              llvm::any_of(op->getUsers(), multipliesMatrices)
                        : op && isCheap(op);
  if (canCompute && depthLeft > 0) {
    double bytes = 0;
    for (Value input : getTensorInputs(op))
      bytes += weigh(input, depthLeft - 1);
    if (bytes < best.bytes * (isGather(op) ? 1 + indexAllowance : 1))
      best = {bytes, true};
  }
  choices[tensor] = best;
  return best.bytes;
}

unsigned Chooser::commit(Value tensor) {
  if (auto found = depths.find(tensor); found != depths.end())
    return found->second;
  unsigned depth = 0;
  if (choices.at(tensor).isComputed) {
    recomputed.insert(tensor.getDefiningOp());
    for (Value input : getTensorInputs(tensor.getDefiningOp()))
      depth = std::max(depth, commit(input) + 1);
  }
  return depths[tensor] = depth;
}

void Chooser::mergeSlices(Value whole) {
  SmallVector<Operation *> slices;
  double bytes = 0;
  for (Operation *user : whole.getUsers())
    if (isa<tensor::ExtractSliceOp>(user) && !recomputed.contains(user) &&
        depths.contains(user->getResult(0))) {
      slices.push_back(user);
      bytes += getBytes(user->getResult(0));
    }
  if (!slices.empty() && bytes >= getBytes(whole))
    recomputed.insert_range(slices);
}

DenseSet<Operation *>
dtensor::chooseRecomputed(func::FuncOp joint, Shapes &shapes,
                          const SetVector<Value> &given,
                          const DenseSet<Operation *> &run) {
  DenseSet<unsigned> written;
  for (unsigned index : llvm::seq(joint.getNumResults()))
    if (auto tied = getIndex(joint.getResultAttr(index, attr_names::writes)))
      written.insert(*tied);

  Chooser chooser(shapes, run);
  for (BlockArgument argument : joint.getArguments())
    if (given.contains(argument) || !written.contains(argument.getArgNumber()))
      chooser.addAvailable(argument);
  for (Operation &op : joint.front())
    for (Value result : op.getResults())
      if (given.contains(result))
        chooser.decide(result);
  for (Operation &op : joint.front())
    if (isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op) ||
        (op.getNumResults() == 1 && !isAlwaysRepeated(&op)))
      chooser.mergeSlices(op.getResult(0));
  return std::move(chooser.recomputed);
}
