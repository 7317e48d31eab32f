//===- Graph.cpp - Helpers for passes over a global graph -----------------===//

#include "Graph.h"

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::dtensor {

bool isGlobalGraph(func::FuncOp function) {
  return (function.isPublic() || flow::isRegion(function)) &&
         !function.isExternal() && !function->hasAttr(attr_names::perRank);
}

static LogicalResult verifyOneBlock(func::FuncOp function) {
  if (function.getBody().hasOneBlock() &&
      isa<func::ReturnOp>(function.front().back()))
    return success();
  return emitError(function.getLoc())
         << "'" << function.getName() << "' has branches; a graph is one block";
}

LogicalResult verifyNoCollectives(func::FuncOp function) {
  WalkResult walk =
      function.walk<WalkOrder::PreOrder>([](Operation *op) -> WalkResult {
        if (isa<LocalMapOp>(op))
          return WalkResult::skip();
        if (!isa_and_present<collective::CollectiveDialect>(op->getDialect()))
          return WalkResult::advance();
        return op->emitOpError("is a per-rank op, so it belongs in a "
                               "local_map or in a per-rank function");
      });
  return failure(walk.wasInterrupted());
}

LogicalResult verifyNoShards(Operation *op) {
  if (llvm::any_of(op->getOperandTypes(), isLocalShard))
    return op->emitOpError(
        "cannot use a local shard; only from_local, local_map "
        "and return can");
  if (llvm::any_of(op->getResultTypes(), isLocalShard))
    return op->emitOpError(
        "cannot make a local shard; only to_local and local_map "
        "can");
  return success();
}

FailureOr<MeshAttr> resolveMesh(func::FuncOp function, MeshAttr planned) {
  if (failed(verifyOneBlock(function)) || failed(verifyNoCollectives(function)))
    return failure();
  MeshAttr mesh = planned;
  AttrTypeWalker walker;
  MeshAttr other;
  walker.addWalk([&](MeshAttr found) {
    mesh = mesh ? mesh : found;
    other = found;
    return found == mesh ? WalkResult::advance() : WalkResult::interrupt();
  });
  WalkResult walk =
      function->walk<WalkOrder::PreOrder>([&](Operation *op) -> WalkResult {
        auto differs = [&](auto element) {
          return walker.walk(element).wasInterrupted();
        };
        if (!llvm::any_of(op->getResultTypes(), differs) &&
            (op != function || !differs(op->getAttrDictionary())))
          return WalkResult::advance();
        return emitError(op->getLoc())
               << "this is on " << other << ", but the graph is on " << mesh;
      });
  if (walk.wasInterrupted())
    return failure();
  if (!mesh)
    mesh = MeshAttr::get(function.getContext(), {}, {});
  function->setAttr(attr_names::mesh, mesh);
  return mesh;
}

LogicalResult verifyPlaced(func::FuncOp function, Shapes &shapes) {
  auto lacksLayout = [](Type type) {
    return isa<TensorType>(type) && !getLayoutAttr(type);
  };
  auto report =
      [](Location loc) {
        return emitError(loc)
               << "a tensor here has no layout; run --dtensor-propagate first";
      };
  if (failed(resolveMesh(function)))
    return failure();
  if (llvm::any_of(function.getArgumentTypes(), lacksLayout))
    return report(function.getLoc());
  for (Operation &op : function.front()) {
    if (llvm::any_of(op.getResultTypes(), lacksLayout))
      return report(op.getLoc());
    if (isa<FromLocalOp, ToLocalOp, LocalMapOp, func::ReturnOp>(op))
      continue;
    if (llvm::any_of(op.getResultTypes(), isLocalShard) ||
        llvm::any_of(getInputs(&op),
                     [](Value input) { return isLocalShard(input.getType()); }))
      return op.emitOpError("cannot work on local shards outside a local_map");
  }
  return verifyShapes(function, shapes);
}

static LogicalResult verifyShape(Value value, Shapes &shapes) {
  auto type = dyn_cast<TensorType>(value.getType());
  if (!type || isLocalShard(type))
    return success();
  if (!type.hasRank())
    return emitError(value.getLoc()) << type << " needs a rank";
  if (!isGlobal(type))
    return emitError(value.getLoc())
           << type << " has an encoding that is not a layout";
  if (failed(verifyLimits(value.getLoc(), type)))
    return failure();
  if (!type.getElementType().isSignlessIntOrIndexOrFloat())
    return emitError(value.getLoc())
           << getPlainType(type) << " needs signless integers or floats";
  for (auto [dim, size] : llvm::enumerate(type.getShape())) {
    if (ShapedType::isStatic(size) ||
        Shapes::dependsOnlyOnSizes(shapes.getSize(value, dim)))
      continue;
    InFlightDiagnostic error =
        emitError(value.getLoc())
        << "dimension " << dim << " of " << getPlainType(type)
        << " is not an expression of the function's sizes";
    if (isa<BlockArgument>(value) || value.getDefiningOp<FromLocalOp>())
      error << "; give it a 'dtensor.shape'";
    return error;
  }
  return success();
}

LogicalResult verifyShapes(func::FuncOp function, Shapes &shapes) {
  // Check the tangents last. A tangent has its result's shape, so an error
  // belongs on that result.
  SmallVector<Value> values, tangents;
  for (BlockArgument argument : function.getArguments()) {
    bool isTangent = function.getArgAttr(argument.getArgNumber(),
                                         attr_names::tangentOf) != nullptr;
    (isTangent ? tangents : values).push_back(argument);
  }
  for (Operation &op : function.front())
    llvm::append_range(values, op.getResults());
  llvm::append_range(values, tangents);
  return success(llvm::all_of(values, [&](Value value) {
    return succeeded(verifyShape(value, shapes));
  }));
}

/// Returns how many of `types` come before the first that has the attribute
/// `name` in `attrs`. Checks that all later ones have the attribute too, and
/// that its value is the index of a matching tensor in `others`.
static FailureOr<unsigned> countLeading(func::FuncOp function, StringRef name,
                                        ArrayAttr attrs, TypeRange types,
                                        TypeRange others) {
  unsigned count = types.size();
  for (auto [index, type] : llvm::enumerate(types)) {
    std::optional<unsigned> other =
        attrs ? getIndex(cast<DictionaryAttr>(attrs[index]).get(name))
              : std::nullopt;
    if (!other && count == types.size())
      continue;
    if (!other)
      return emitError(function.getLoc())
             << "all that have '" << name << "' must come last";
    count = std::min<unsigned>(count, index);
    auto isLike = [&](Type tensor) {
      return isLocalShard(tensor) ||
             (isGlobal(tensor) && getPlainType(tensor) == getPlainType(type));
    };
    if (*other >= others.size() || !isGlobal(type) || !isLike(others[*other]))
      return emitError(function.getLoc())
             << "'" << name << " = " << *other
             << "' does not name a tensor like " << type;
  }
  return count;
}

FailureOr<JointSignature> getJointSignature(func::FuncOp function) {
  TypeRange arguments =
                function.getArgumentTypes().drop_back(getNumSizes(function)),
            results = function.getResultTypes();
  unsigned numArguments = arguments.size();
  if (function->hasAttr(attr_names::backward))
    return JointSignature{numArguments, 0, function.getNumResults()};
  FailureOr<unsigned> primals =
      countLeading(function, attr_names::tangentOf, function.getArgAttrsAttr(),
                   arguments, results);
  if (failed(primals))
    return failure();
  FailureOr<unsigned> outputs =
      countLeading(function, attr_names::gradientOf, function.getResAttrsAttr(),
                   results, arguments.take_front(*primals));
  if (failed(outputs) ||
      failed(countLeading(function, attr_names::tangentOf,
                          function.getArgAttrsAttr(), arguments,
                          results.take_front(*outputs))))
    return failure();
  return JointSignature{*primals, numArguments - *primals, *outputs};
}

void updateSignature(func::FuncOp function) {
  Block &body = function.front();
  function.setFunctionType(
      FunctionType::get(function.getContext(), body.getArgumentTypes(),
                        body.getTerminator()->getOperandTypes()));
}

RankedTensorType getReplicatedType(Type type, MeshAttr mesh) {
  return getPlacedType(
      type, mesh,
      Layout::replicated(cast<ShapedType>(type).getRank(), mesh.getNumAxes()));
}

Layout resolvePlacements(ArrayRef<Placement> placements,
                         RankedTensorType type) {
  SmallVector<Placement> resolved(placements);
  for (Placement &placement : resolved)
    placement.dim += placement.dim < 0 ? type.getRank() : 0;
  return Layout::fromPlacements(resolved, type.getRank());
}

std::string describeLayout(Type placed) {
  return toString(getLayoutAttr(placed).getPlacements().getValue());
}

SetVector<Value> getInputs(Operation *op) {
  SetVector<Value> inputs(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

OpOperand &skipToLocal(OpOperand &use) {
  auto shard = use.get().getDefiningOp<ToLocalOp>();
  return shard ? shard->getOpOperand(0) : use;
}

bool isBlank(Value value) {
  return isa_and_present<tensor::EmptyOp, linalg::FillOp>(
      value.getDefiningOp());
}

bool isZeroFill(Value value) {
  auto fill = value.getDefiningOp<linalg::FillOp>();
  return fill && (matchPattern(fill.value(), m_AnyZeroFloat()) ||
                  matchPattern(fill.value(), m_Zero()));
}

bool touchesTensors(Operation *op) {
  return op
      ->walk([](Operation *nested) {
        auto isTensor = llvm::IsaPred<TensorType>;
        bool touches = llvm::any_of(nested->getOperandTypes(), isTensor) ||
                       llvm::any_of(nested->getResultTypes(), isTensor);
        return touches ? WalkResult::interrupt() : WalkResult::advance();
      })
      .wasInterrupted();
}

} // namespace mlir::dtensor
