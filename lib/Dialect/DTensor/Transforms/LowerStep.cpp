//===- LowerStep.cpp - One step of a move, on this rank's piece -----------===//
//
// A collective sends blocks of one shape, stacked by rank. Where pieces are
// even, stacking is a reshape and a transpose. Elsewhere each element is found
// by its global index, and blocks are padded to the largest.
//
//===----------------------------------------------------------------------===//

#include "LowerStep.h"

#include "Moves.h"
#include "Rules.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/Transforms/PieceBuilder.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::dtensor;

Value dtensor::buildGuarded(ImplicitLocOpBuilder &builder, Value condition,
                            function_ref<Value()> then, TypedAttr otherwise) {
  if (!condition || matchPattern(condition, m_One()))
    return then();
  return scf::IfOp::create(
             builder, condition,
             [&](OpBuilder &, Location) {
               scf::YieldOp::create(builder, then());
             },
             [&](OpBuilder &, Location) {
               Value constant = arith::ConstantOp::create(builder, otherwise);
               scf::YieldOp::create(builder, constant);
             })
      .getResult(0);
}

namespace {

/// Where an element of a new tensor comes from.
struct Source {
  SmallVector<Value> indices;
  /// The conditions under which it comes from anywhere.
  SmallVector<Value> conditions = {};
};

/// A coarse piece and the stack of the finer blocks that it is made of, as
/// views of one tensor with a dimension for each of the group's axes.
struct StackViews {
  SmallVector<int64_t> pieceShape, stackShape;
  SmallVector<ReassociationIndices> pieceGroups, stackGroups;
  /// The dimension of `pieceShape` at each of `stackShape`.
  SmallVector<int64_t> permutation;
};

class StepLowering {
public:
  StepLowering(ImplicitLocOpBuilder &b, RankedTensorType type, const Step &step,
               StringAttr reason)
      : b(b), mesh(getLayoutAttr(type).getMesh()),
        tensor(getTensorOnMesh(type)),
        from(getLayout(type).canonical(tensor.shape, tensor.mesh)), to(step.to),
        step(step), reason(reason), element(type.getElementType()),
        block(getBlockShape(from, step, tensor)) {}

  Value lower(Value piece);

private:
  PieceBuilder self() { return {b, b.getLoc(), mesh}; }
  SmallVector<OpFoldResult> shapeOf(const Layout &layout) {
    return self().shape(getPlacedType(
        RankedTensorType::get(tensor.shape, element), mesh, layout));
  }
  SmallVector<OpFoldResult> asIndices(ArrayRef<int64_t> sizes) {
    return getAsIndexOpFoldResult(b.getContext(), sizes);
  }
  SmallVector<int64_t> stackShape() const {
    SmallVector<int64_t> shape = {groupSize(tensor.mesh, step.axes)};
    shape.append(block);
    return shape;
  }
  Value isBelow(Value index, OpFoldResult end) {
    return arith::CmpIOp::create(
        b, arith::CmpIPredicate::ult, index,
        getValueOrCreateConstantIndexOp(b, b.getLoc(), end));
  }

  Value gather(Value source, ArrayRef<OpFoldResult> shape, TypedAttr padding,
               function_ref<Source(ValueRange)> locate);
  Value slice(Value source, ArrayRef<OpFoldResult> offsets);
  Value lowerLocal(Value piece);

  std::optional<StackViews> findViews(const Layout &coarse, const Layout &fine);
  Value rearrange(Value value, const StackViews &views, bool toStack);
  Value pad(Value piece, bool stacked);
  Value stack(Value piece);
  Value unstack(Value stack);
  Value crop(Value padded) {
    return slice(padded, asIndices(SmallVector<int64_t>(block.size())));
  }

  template <typename OpT, typename... Attrs>
  Value communicate(Value input, ArrayRef<int64_t> shape, Attrs... attrs) {
    auto names =
        llvm::map_to_vector(step.axes, [&](unsigned axis) -> Attribute {
          return mesh.getNames()[axis];
        });
    Value future = OpT::create(
        b, collective::FutureType::get(RankedTensorType::get(shape, element)),
        input, Value(), b.getArrayAttr(names), attrs..., reason);
    return collective::WaitOp::create(b, future).getResult();
  }

  ImplicitLocOpBuilder &b;
  MeshAttr mesh;
  TensorOnMesh tensor;
  Layout from;
  const Layout &to;
  const Step &step;
  StringAttr reason;
  Type element;
  SmallVector<int64_t> block;
};

} // namespace

Value StepLowering::gather(Value source, ArrayRef<OpFoldResult> shape,
                           TypedAttr padding,
                           function_ref<Source(ValueRange)> locate) {
  Value empty = tensor::EmptyOp::create(b, shape, element);
  auto buildBody = [&](OpBuilder &, Location, ValueRange) {
    SmallVector<Value> at;
    for (size_t loop : llvm::seq(shape.size()))
      at.push_back(linalg::IndexOp::create(b, loop));
    Source found = locate(at);
    Value all;
    for (Value condition : found.conditions)
      all = all ? arith::AndIOp::create(b, all, condition) : condition;
    auto read = [&]() -> Value {
      return tensor::ExtractOp::create(b, source, found.indices);
    };
    linalg::YieldOp::create(b, buildGuarded(b, all, read, padding));
  };
  return linalg::GenericOp::create(
             b, empty.getType(), ValueRange(), empty,
             b.getMultiDimIdentityMap(shape.size()),
             SmallVector<utils::IteratorType>(shape.size(),
                                              utils::IteratorType::parallel),
             buildBody)
      .getResult(0);
}

/// The piece under `to` that starts at `offsets` of `source`.
Value StepLowering::slice(Value source, ArrayRef<OpFoldResult> offsets) {
  SmallVector<OpFoldResult> ones(offsets.size(), b.getIndexAttr(1));
  return b.createOrFold<tensor::ExtractSliceOp>(source, offsets, shapeOf(to),
                                                ones);
}

Value StepLowering::lowerLocal(Value piece) {
  // One rank keeps each value of a sum or product; all may keep one of a max.
  Axes keptOnce;
  TypedAttr identity;
  for (auto [axis, kind] : llvm::enumerate(to.partials)) {
    if (!kind || from.partials[axis])
      continue;
    identity = getIdentity(*kind, element);
    if (from.isReplicatedOn(axis) && !isIdempotent(*kind))
      keptOnce.push_back(axis);
  }
  auto dims = llvm::zip_equal(from.dims, to.dims, tensor.shape);
  auto translate = [&](PieceBuilder &me, ValueRange at) {
    Source source = {at};
    for (auto [index, dim] : llvm::zip_equal(source.indices, dims)) {
      auto [before, after, size] = dim;
      if (before == after)
        continue;
      Value global = me.toGlobal(after, size, index);
      index = me.toLocal(before, size, global);
      if (after.axes.size() < before.axes.size())
        source.conditions.push_back(me.holds(before, size, global));
    }
    return source;
  };

  bool isContiguous = llvm::all_of(dims, [](auto dim) {
    auto [before, after, size] = dim;
    return before == after || after.outer == 1;
  });
  if (keptOnce.empty() && isContiguous && keepsShards(from, to, tensor)) {
    PieceBuilder me = self();
    Value zero = arith::ConstantIndexOp::create(b, 0);
    return slice(
        piece,
        getAsOpFoldResult(
            translate(me, SmallVector<Value>(block.size(), zero)).indices));
  }
  return gather(piece, shapeOf(to), identity, [&](ValueRange at) {
    PieceBuilder me = self();
    Source source = translate(me, at);
    if (!keptOnce.empty())
      source.conditions.push_back(
          isBelow(me.member(keptOnce), b.getIndexAttr(1)));
    return source;
  });
}

/// Nothing unless all pieces at both ends are even.
std::optional<StackViews> StepLowering::findViews(const Layout &coarse,
                                                  const Layout &fine) {
  StackViews views;
  views.permutation.resize(step.axes.size());
  views.stackGroups.emplace_back(
      llvm::to_vector(llvm::seq<int64_t>(step.axes.size())));
  for (auto [wide, narrow, size, extent] :
       llvm::zip_equal(coarse.dims, fine.dims, tensor.shape, block)) {
    if (!isEven(wide, size, tensor.mesh) || !isEven(narrow, size, tensor.mesh))
      return std::nullopt;
    ReassociationIndices &pieceGroup = views.pieceGroups.emplace_back();
    ReassociationIndices &stackGroup = views.stackGroups.emplace_back();
    auto addDim = [&](int64_t length) {
      pieceGroup.push_back(static_cast<int64_t>(views.pieceShape.size()));
      views.pieceShape.push_back(length);
      return pieceGroup.back();
    };
    auto addBlockDim = [&](int64_t length) {
      stackGroup.push_back(static_cast<int64_t>(views.permutation.size()));
      views.permutation.push_back(addDim(length));
    };
    bool isSplit = narrow.axes.size() > wide.axes.size();
    int64_t outer = isSplit ? narrow.outer : 1;
    if (outer != 1)
      addBlockDim(outer);
    if (isSplit)
      for (unsigned axis : llvm::drop_begin(narrow.axes, wide.axes.size()))
        views.permutation[llvm::find(step.axes, axis) - step.axes.begin()] =
            addDim(tensor.mesh[axis]);
    addBlockDim(extent / outer);
  }
  views.stackShape = applyPermutation(views.pieceShape, views.permutation);
  return views;
}

Value StepLowering::rearrange(Value value, const StackViews &views,
                              bool toStack) {
  ArrayRef<int64_t> before = toStack ? views.pieceShape : views.stackShape;
  ArrayRef<int64_t> after = toStack ? views.stackShape : views.pieceShape;
  if (cast<ShapedType>(value.getType()).getShape() != before)
    value = tensor::ExpandShapeOp::create(
        b, RankedTensorType::get(before, element), value,
        toStack ? views.pieceGroups : views.stackGroups);
  if (!isIdentityPermutation(views.permutation))
    value = linalg::TransposeOp::create(
                b, value, tensor::EmptyOp::create(b, after, element),
                toStack ? views.permutation
                        : invertPermutationVector(views.permutation))
                ->getResult(0);
  ArrayRef<ReassociationIndices> groups =
      toStack ? views.stackGroups : views.pieceGroups;
  if (groups.size() == after.size())
    return value;
  return tensor::CollapseShapeOp::create(b, value, groups);
}

/// One padded block, or a stack with one for each member of the group.
Value StepLowering::pad(Value piece, bool stacked) {
  if (!stacked && cast<ShapedType>(piece.getType()).hasStaticShape())
    return piece;
  return gather(
      piece, asIndices(stacked ? stackShape() : block), b.getZeroAttr(element),
      [&](ValueRange at) {
        PieceBuilder me = self();
        PieceBuilder receiver =
            stacked ? me.forMember(step.axes, at.front()) : me;
        Source source = {at.take_back(block.size())};
        for (auto [index, before, after, size] : llvm::zip_equal(
                 source.indices, from.dims, to.dims, tensor.shape)) {
          bool isSplit = stacked && after.axes.size() > before.axes.size();
          const DimSplit &narrow = isSplit ? after : before;
          if (!isEven(narrow, size, tensor.mesh))
            source.conditions.push_back(
                isBelow(index, (isSplit ? receiver : me).extent(narrow, size)));
          if (isSplit)
            index =
                me.toLocal(before, size, receiver.toGlobal(after, size, index));
        }
        return source;
      });
}

Value StepLowering::stack(Value piece) {
  if (std::optional<StackViews> views = findViews(from, to))
    return rearrange(piece, *views, /*toStack=*/true);
  return pad(piece, /*stacked=*/true);
}

Value StepLowering::unstack(Value stack) {
  if (std::optional<StackViews> views = findViews(to, from))
    return rearrange(stack, *views, /*toStack=*/false);
  return gather(stack, shapeOf(to), TypedAttr(), [&](ValueRange at) {
    PieceBuilder me = self(), sender = self();
    Source source = {at};
    for (auto [index, before, after, size] :
         llvm::zip_equal(source.indices, from.dims, to.dims, tensor.shape)) {
      if (before.axes.size() <= after.axes.size())
        continue;
      Value global = me.toGlobal(after, size, index);
      sender.moveToOwner(before, size, global);
      index = sender.toLocal(before, size, global);
    }
    source.indices.insert(source.indices.begin(), sender.member(step.axes));
    return source;
  });
}

Value StepLowering::lower(Value piece) {
  using namespace collective;
  if (llvm::is_contained(tensor.shape, 0))
    return tensor::EmptyOp::create(b, shapeOf(to), element);
  auto reduction = [&] {
    return ReductionAttr::get(
        b.getContext(),
        from.partials[step.axes.front()].value_or(Reduction::Sum));
  };
  switch (step.kind) {
  case StepKind::Local:
    return lowerLocal(piece);
  case StepKind::AllReduce:
    return communicate<AllReduceOp>(
        piece, cast<ShapedType>(piece.getType()).getShape(), reduction());
  case StepKind::AllGather:
    return unstack(
        communicate<AllGatherOp>(pad(piece, /*stacked=*/false), stackShape()));
  case StepKind::ReduceScatter:
    return crop(communicate<ReduceScatterOp>(stack(piece), block, reduction()));
  case StepKind::AllToAll:
    return unstack(communicate<AllToAllOp>(stack(piece), stackShape()));
  case StepKind::Permute:
    return crop(communicate<PermuteOp>(
        pad(piece, /*stacked=*/false), block,
        b.getDenseI64ArrayAttr(getPermuteSources(from, step, tensor.mesh))));
  }
  llvm_unreachable("unknown step");
}

Value dtensor::lowerStep(ImplicitLocOpBuilder &builder, Value piece,
                         RankedTensorType from, const Step &step,
                         StringAttr reason) {
  return StepLowering(builder, from, step, reason).lower(piece);
}
