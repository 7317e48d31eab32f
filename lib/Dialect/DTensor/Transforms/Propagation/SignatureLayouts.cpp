//===- SignatureLayouts.cpp - The layouts that a caller sees --------------===//

#include "Propagation/SignatureLayouts.h"

#include "Rules/Resharding.h"
#include "SignatureAttrs.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::dtensor;

void SignatureLayouts::collectCallersSplits() {
  SmallVector<Type> types(function.front().getArgumentTypes());
  for (Operation &op : function.front())
    llvm::append_range(types, op.getResultTypes());
  for (Type type : llvm::make_filter_range(types, isPlaced))
    for (const DimSplit &split : getLayout(type).dims)
      if (!llvm::is_contained(callersSplits, split))
        callersSplits.push_back(split);
}

void SignatureLayouts::placeArguments(
    function_ref<void(BlockArgument)> onPlaced) {
  SignatureAttrs attrs(function);
  for (BlockArgument argument : function.getArguments()) {
    auto type = dyn_cast<RankedTensorType>(argument.getType());
    if (!isGlobal(argument.getType()))
      continue;
    if (Attribute layout =
            attrs.arguments[argument.getArgNumber()].erase(attr_names::layout))
      type = type.cloneWithEncoding(layout);
    argument.setType(isPlaced(type) ? canonical(type)
                                    : getReplicatedType(type, mesh));
    onPlaced(argument);
  }
  collectCallersSplits();
}

std::string SignatureLayouts::describeResult(unsigned index) {
  if (flow::isRegion(function))
    return "the next iteration of a loop";
  std::optional<unsigned> argument =
      getIndex(function.getResultAttr(index, attr_names::gradientOf));
  auto name = function.getResultAttrOfType<StringAttr>(index, attr_names::name);
  if (!argument && name && !name.empty())
    return llvm::formatv("the result '{0}'", name.getValue());
  if (!argument)
    return llvm::formatv("result {0}", index);
  if (auto paths = function.getArgAttrOfType<ArrayAttr>(*argument,
                                                        attr_names::parameter))
    return llvm::formatv("the gradient of '{0}'",
                         cast<StringAttr>(paths[0]).getValue());
  return llvm::formatv("the gradient of argument {0}", *argument);
}

RankedTensorType SignatureLayouts::chooseResultType(unsigned index, Value value,
                                                    History history) {
  auto type = cast<RankedTensorType>(value.getType());
  auto likeArgument = [&](unsigned argument) {
    return canonical(type.cloneWithEncoding(
        getLayoutAttr(function.getArgument(argument).getType())));
  };
  if (auto written =
          getIndex(function.getResultAttr(index, attr_names::writes)))
    return likeArgument(*written);
  // The two sides of a branch agree on its layouts afterwards.
  if (flow::isRegion(function))
    return type;
  if (index >= signature.numOutputs)
    return getReducedType(likeArgument(
        *getIndex(function.getResultAttr(index, attr_names::gradientOf))));
  if (Attribute layout = function.getResultAttr(index, attr_names::layout))
    return canonical(type.cloneWithEncoding(layout));
  if (Type declared = function.getResultTypes()[index]; isPlaced(declared))
    return canonical(declared);

  bool isState = function.getResultAttr(index, attr_names::state) != nullptr;
  if (history.isRequested && !isState)
    return type;

  Layout layout = getLayout(type);
  if (!isState && !function.getResultAttr(index, attr_names::distributed)) {
    if (!layout.isPartial() && !history.isRearranged)
      return type;
    emitWarning(value.getLoc())
        << describeResult(index)
        << " is the whole value, as on one device, where eager PyTorch returns "
           "each rank's own part; do not reduce or gather it again";
    return history.isRearranged ? getReplicatedType(type, mesh)
                                : getReducedType(type);
  }
  // A caller could easily mistake one rank's term for the whole value, as in
  // `loss.item()`. So a result stays partial only if the caller passed an
  // argument that is partial in the same way, and a scalar never does.
  bool isExpected = llvm::any_of(function.getArguments(), [&](Value argument) {
    return isPlaced(argument.getType()) &&
           getLayout(argument.getType()).partials == layout.partials;
  });
  if (!isExpected || isState || type.getRank() == 0)
    layout = layout.reduced();
  // Return a DTensor with plain torch.chunk shards, unless the caller's own
  // arguments or plan use this same split.
  for (DimSplit &split : layout.dims) {
    if (split.unit != 1 || !llvm::is_contained(callersSplits, split)) {
      split = {split.axes};
      llvm::sort(split.axes);
    }
  }
  return getPlacedType(type, mesh, layout);
}

Operation *SignatureLayouts::findStartOfBackward() {
  Block &body = function.front();
  Operation *first = body.getTerminator();
  for (Value tangent : signature.getTangents(function)) {
    for (Operation *user : tangent.getUsers()) {
      user = body.findAncestorOpInBlock(*user);
      first = user->isBeforeInBlock(first) ? user : first;
    }
  }
  return first;
}

LogicalResult SignatureLayouts::placeTangents() {
  Operation *terminator = function.front().getTerminator();
  for (BlockArgument tangent : signature.getTangents(function)) {
    Value output = terminator->getOperand(*getIndex(
        function.getArgAttr(tangent.getArgNumber(), attr_names::tangentOf)));
    LayoutAttr layout = getLayoutAttr(output.getType());
    auto local = output.getDefiningOp<ToLocalOp>();
    bool isDeclared = local && local.getGradient();
    auto type = cast<RankedTensorType>(tangent.getType());
    ArrayRef<Placement> placements =
        (isDeclared ? local.getGradientAttr() : layout.getPlacements())
            .getValue();
    if (auto misfit =
            explainMisfit(placements, type.getShape(), type.getElementType()))
      return emitError(tangent.getLoc())
             << "a tangent cannot be " << toString(placements) << ": "
             << *misfit;
    Layout arriving = resolvePlacements(placements, type);
    tangent.setType(
        getPlacedType(type, mesh, isDeclared ? arriving : arriving.reduced()));
  }
  return success();
}
