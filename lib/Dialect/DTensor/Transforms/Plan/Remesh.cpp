//===- Remesh.cpp - Moving a global graph to another mesh -----------------===//

#include "Plan/Remesh.h"

#include "Plan/ModuleTree.h"
#include "llvm/ADT/StringExtras.h"

namespace mlir::dtensor {

MeshAttr parseMesh(StringRef text, MLIRContext *context) {
  auto emit = [&] { return emitError(UnknownLoc::get(context)); };
  SmallVector<StringAttr> names;
  SmallVector<int64_t> shape;
  for (StringRef axis : llvm::split(text, ',')) {
    auto [name, size] = axis.split('=');
    names.push_back(StringAttr::get(context, name.trim()));
    if (!llvm::to_integer(size.trim(), shape.emplace_back(), 10)) {
      emit() << "'" << text << "' is not a mesh such as tp=2 or dp=2,tp=4";
      return {};
    }
  }
  return MeshAttr::getChecked(emit, context, ArrayRef(names), ArrayRef(shape));
}

/// Returns the first op whose attributes or result types contain an `Attr` for
/// which `isSought` is true, or null.
template <typename Attr>
static Operation *findHolder(ModuleOp graph,
                             function_ref<bool(Attr)> isSought) {
  AttrTypeWalker walker;
  walker.addWalk([&](Attr attr) {
    return isSought(attr) ? WalkResult::interrupt() : WalkResult::advance();
  });
  auto holds = [&](auto part) { return walker.walk(part).wasInterrupted(); };
  Operation *holder = nullptr;
  graph.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (holds(op->getAttrDictionary()) ||
        llvm::any_of(op->getResultTypes(), holds))
      holder = op;
    return holder ? WalkResult::interrupt() : WalkResult::advance();
  });
  return holder;
}

MeshAttr findMesh(ModuleOp graph) {
  MeshAttr mesh;
  findHolder<MeshAttr>(graph, [&](MeshAttr found) {
    mesh = found;
    return true;
  });
  return mesh;
}

/// Returns, for each axis of `from`, the matching axis of `to`, if there is
/// one.
static SmallVector<std::optional<unsigned>> pairAxes(MeshAttr from,
                                                     MeshAttr to) {
  auto axes = llvm::map_to_vector(
      from.getNames(), [&](StringAttr name) { return to.findAxis(name); });
  if (from.getNumAxes() == to.getNumAxes() &&
      llvm::none_of(axes, [](auto axis) { return axis.has_value(); }))
    for (auto [index, axis] : llvm::enumerate(axes))
      axis = index;
  return axes;
}

/// Fails if the graph depends on the old mesh in a way that rewriting its
/// attributes cannot mend, such as by the static sizes of local tensors.
static LogicalResult verifyRemeshable(ModuleOp graph, MeshAttr from,
                                      MeshAttr to,
                                      ArrayRef<std::optional<unsigned>> axes) {
  auto refuse = [&](Operation *op) {
    return emitError(op->getLoc())
           << "cannot change the mesh from " << from << " to " << to << ": ";
  };
  if (Operation *op =
          findHolder<PieceAttr>(graph, [](PieceAttr) { return true; }))
    return refuse(op) << "this was traced for the sizes of one rank's shards; "
                         "export the model again";

  bool isPlanned = false;
  graph.walk(
      [&](BoundaryOp op) { isPlanned |= !isUnwrapping(op.getPattern()); });
  bool axesStay = from.getNumAxes() == to.getNumAxes();
  for (auto [index, axis] : llvm::enumerate(axes)) {
    axesStay &= axis == index;
    StringAttr name = from.getNames()[index];
    if (isPlanned && axis && from.getShape()[index] == 1 &&
        to.getShape()[*axis] > 1)
      return refuse(graph) << "a plan keeps no placements for " << name
                           << " at size 1; give the plan again";
    auto usesAxis = [at = index](PlacementsAttr placements) {
      return at < placements.getValue().size() &&
             !placements.getValue()[at].isReplicate();
    };
    if (Operation *op =
            axis ? nullptr : findHolder<PlacementsAttr>(graph, usesAxis))
      return refuse(op) << "this uses the axis " << name;
  }
  auto isByAxis = [](CostModelAttr costs) {
    return costs.getLatency() || costs.getBandwidth() || costs.getLinks();
  };
  if (Operation *op =
          axesStay ? nullptr : findHolder<CostModelAttr>(graph, isByAxis))
    return refuse(op) << "the cost model has a number for each old axis";
  return success();
}

LogicalResult remesh(ModuleOp graph, MeshAttr from, MeshAttr to) {
  SmallVector<std::optional<unsigned>> axes = pairAxes(from, to);
  if (failed(verifyRemeshable(graph, from, to, axes)))
    return failure();
  AttrTypeReplacer replacer;
  replacer.addReplacement([&](MeshAttr) { return to; });
  replacer.addReplacement([&](PlacementsAttr old) {
    SmallVector<Placement> placements(to.getNumAxes());
    for (auto [axis, placement] : llvm::zip(axes, old.getValue()))
      if (axis)
        placements[*axis] = placement;
    return PlacementsAttr::get(to.getContext(), placements);
  });
  // AttrTypeReplacer does not visit the type of a dense elements attribute.
  replacer.addReplacement([&](DenseIntOrFPElementsAttr elements) {
    return elements.reshape(
        cast<ShapedType>(replacer.replace(elements.getType())));
  });
  replacer.recursivelyReplaceElementsIn(graph, /*replaceAttrs=*/true,
                                        /*replaceLocs=*/false,
                                        /*replaceTypes=*/true);
  return success();
}

} // namespace mlir::dtensor
