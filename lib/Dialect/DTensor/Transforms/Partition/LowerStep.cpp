//===- LowerStep.cpp - One resharding step on a local shard ---------------===//
//
// A collective exchanges blocks of one shape, stacked by rank along a leading
// dimension. So a step becomes: pack the shard into blocks, communicate, and
// unpack. For an all-to-all from shard(0) to shard(1) of a 4x6 tensor on two
// ranks:
//
//   2x6     this rank's rows
//   2x2x3   stack: one 2x3 block for each receiver
//   2x2x3   all_to_all: one block from each sender
//   4x3     unstack: this rank's columns
//
// If the shards are even, stacking is a reshape and a transpose. Otherwise the
// blocks are padded to the largest, and a `linalg.generic` finds each element
// by its global index. But shards of the leading dimension are short only at
// the end of the tensor. So there the stack is the tensor with some more rows,
// which are never read, and no element moves.
//
//===----------------------------------------------------------------------===//

#include "Partition/LowerStep.h"

#include "Rules/Resharding.h"
#include "Rules/Rules.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/IR/ReduceType.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "dtensor/Dialect/Utils/ShardBuilder.h"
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

/// The position in the source tensor from which an element of a new tensor is
/// read.
struct Source {
  SmallVector<Value> indices;
  /// The element is padding unless all of these hold.
  SmallVector<Value> conditions = {};
};

/// How to turn a shard into a stack of the smaller blocks that it consists of,
/// and back. The shard expands to `shardShape`, which has a dimension for each
/// of the group's axes. Transposing those to the front gives `stackShape`,
/// which collapses to the stack.
struct StackViews {
  SmallVector<OpFoldResult> shardShape, stackShape;
  SmallVector<ReassociationIndices> shardGroups, stackGroups;
  /// For each dimension of `stackShape`, the matching dimension of
  /// `shardShape`.
  SmallVector<int64_t> permutation;
};

class StepLowering {
public:
  StepLowering(ImplicitLocOpBuilder &b, RankedTensorType type,
               ArrayRef<OpFoldResult> sizes, const Step &step,
               StringAttr reason)
      : b(b), mesh(getLayoutAttr(type).getMesh()),
        tensor(getTensorOnMesh(type)), sizes(sizes),
        from(getLayout(type).canonical(tensor.shape, tensor.mesh)), to(step.to),
        step(step), reason(reason), element(type.getElementType()) {}

  Value lower(Value shard);

private:
  ShardBuilder self() { return {b, b.getLoc(), mesh}; }
  SmallVector<OpFoldResult> shapeOf(const Layout &layout) {
    return self().shape(
        getPlacedType(RankedTensorType::get(tensor.shape, element), mesh,
                      layout),
        sizes);
  }
  RankedTensorType typeOf(ArrayRef<OpFoldResult> shape) const {
    return RankedTensorType::get(decomposeMixedValues(shape).first, element);
  }
  bool isEvenIn(const DimSplit &split, size_t dim) const {
    return isEven(split, tensor.shape[dim], tensor.mesh);
  }
  bool isEvenIn(const Layout &layout) const {
    return llvm::all_of(llvm::seq(sizes.size()), [&](size_t dim) {
      return isEvenIn(layout.dims[dim], dim);
    });
  }
  SmallVector<OpFoldResult> stackShape() const {
    SmallVector<OpFoldResult> shape = {
        b.getIndexAttr(groupSize(tensor.mesh, step.axes))};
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
  Value lowerLocal(Value shard);
  Value rebalance(Value shard);

  std::optional<unsigned> findPaddedDim(const Layout &coarse,
                                        const Layout &fine);
  Value extend(Value shard, const Layout &layout, OpFoldResult length);
  std::optional<StackViews> findViews(const Layout &coarse, const Layout &fine);
  Value transpose(Value value, ArrayRef<OpFoldResult> before,
                  ArrayRef<OpFoldResult> after, ArrayRef<int64_t> permutation);
  Value rearrange(Value value, const StackViews &views, bool toStack);
  Value pad(Value shard, bool stacked);
  Value stack(Value shard);
  Value unstack(Value stack);
  Value crop(Value padded) {
    if (!paddedDim && isEvenIn(to))
      return padded;
    return slice(padded,
                 SmallVector<OpFoldResult>(sizes.size(), b.getIndexAttr(0)));
  }

  template <typename OpT, typename... Attrs>
  Value communicate(Value input, Type result, Attrs... attrs) {
    auto names =
        llvm::map_to_vector(step.axes, [&](unsigned axis) -> Attribute {
          return mesh.getNames()[axis];
        });
    Value future =
        OpT::create(b, collective::FutureType::get(cast<ShapedType>(result)),
                    input, Value(), b.getArrayAttr(names), attrs..., reason);
    return collective::WaitOp::create(b, future).getResult();
  }

  Value convert(Value value, Type type);
  template <typename OpT>
  Value reduce(Value input, ShapedType result) {
    Reduction kind = from.partials[step.axes.front()].value_or(Reduction::Sum);
    Type sent = kind == Reduction::Sum || kind == Reduction::Avg
                    ? getReduceType(b.getBlock()->getParentOp(), element)
                    : element;
    return convert(communicate<OpT>(convert(input, sent), result.clone(sent),
                                    ReductionAttr::get(b.getContext(), kind)),
                   element);
  }

  ImplicitLocOpBuilder &b;
  MeshAttr mesh;
  TensorOnMesh tensor;
  ArrayRef<OpFoldResult> sizes;
  Layout from;
  const Layout &to;
  const Step &step;
  StringAttr reason;
  Type element;
  SmallVector<OpFoldResult> block;
  /// The dimension that is padded only at its end, if there is one.
  std::optional<unsigned> paddedDim;
};

} // namespace

/// Builds a tensor of `shape` whose elements are read from `source` where
/// `locate` says, or else are `padding`.
Value StepLowering::gather(Value source, ArrayRef<OpFoldResult> shape,
                           TypedAttr padding,
                           function_ref<Source(ValueRange)> locate) {
  return buildFromIndices(b, shape, element, [&](ValueRange at) {
    Source found = locate(at);
    Value all;
    for (Value condition : found.conditions)
      all = all ? arith::AndIOp::create(b, all, condition) : condition;
    auto read = [&]() -> Value {
      return tensor::ExtractOp::create(b, source, found.indices);
    };
    return buildGuarded(b, all, read, padding);
  });
}

/// `value` with its floats converted to `type`.
Value StepLowering::convert(Value value, Type type) {
  Type held = cast<ShapedType>(value.getType()).getElementType();
  if (held == type)
    return value;
  Value empty = tensor::EmptyOp::create(
      b, tensor::getMixedSizes(b, b.getLoc(), value), type);
  auto buildBody = [&](ImplicitLocOpBuilder &body, ValueRange in) -> Value {
    if (held.getIntOrFloatBitWidth() < type.getIntOrFloatBitWidth())
      return arith::ExtFOp::create(body, type, in[0]);
    return arith::TruncFOp::create(body, type, in[0]);
  };
  return buildElementwise(b, value, empty, buildBody).getResult(0);
}

/// Extracts this rank's shard under `to` from `source`, starting at `offsets`.
Value StepLowering::slice(Value source, ArrayRef<OpFoldResult> offsets) {
  SmallVector<OpFoldResult> ones(offsets.size(), b.getIndexAttr(1));
  return b.createOrFold<tensor::ExtractSliceOp>(source, offsets, shapeOf(to),
                                                ones);
}

Value StepLowering::lowerLocal(Value shard) {
  // When a replicated axis becomes a partial sum or product, only its first
  // rank keeps the values. For an idempotent reduction such as max, all ranks
  // do.
  Axes keptOnce;
  TypedAttr identity;
  for (auto [axis, kind] : llvm::enumerate(to.partials)) {
    if (!kind || from.partials[axis])
      continue;
    identity = getIdentity(*kind, element);
    if (from.isReplicatedOn(axis) && !isIdempotent(*kind))
      keptOnce.push_back(axis);
  }
  auto dims = llvm::zip_equal(from.dims, to.dims, sizes);
  auto translate = [&](ShardBuilder &me, ValueRange at) {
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
  if (keptOnce.empty() && from.dims == to.dims)
    return shard;
  if (keptOnce.empty() && isContiguous && keepsShards(from, to, tensor)) {
    ShardBuilder me = self();
    Value zero = arith::ConstantIndexOp::create(b, 0);
    return slice(
        shard,
        getAsOpFoldResult(
            translate(me, SmallVector<Value>(sizes.size(), zero)).indices));
  }
  return gather(shard, shapeOf(to), identity, [&](ValueRange at) {
    ShardBuilder me = self();
    Source source = translate(me, at);
    if (!keptOnce.empty())
      source.conditions.push_back(
          isBelow(me.groupRank(keptOnce), b.getIndexAttr(1)));
    return source;
  });
}

/// If only the leading dimension is uneven, and one more axis splits it in
/// `fine` than in `coarse`, returns it. Dimensions of size 1 may come first.
std::optional<unsigned> StepLowering::findPaddedDim(const Layout &coarse,
                                                    const Layout &fine) {
  std::optional<unsigned> found = fine.dimOf(step.axes.front());
  if (step.axes.size() != 1 || !found || isEvenIn(fine) ||
      fine.dims[*found].outer != 1 ||
      (ShapedType::isStatic(tensor.shape[*found]) && !isEvenIn(coarse)))
    return std::nullopt;
  for (auto [dim, split] : llvm::enumerate(fine.dims))
    if (dim != *found &&
        (!isEvenIn(split, dim) || (dim < *found && !isOneInteger(block[dim]))))
      return std::nullopt;
  return found;
}

/// Lengthens `paddedDim` of a `shard` of `layout` with undefined elements.
Value StepLowering::extend(Value shard, const Layout &layout,
                           OpFoldResult length) {
  SmallVector<OpFoldResult> shape = shapeOf(layout), padded = shape;
  padded[paddedDim.value_or(0)] = length;
  return tensor::InsertSliceOp::create(
      b, b.createOrFold<tensor::CastOp>(typeOf(shape), shard),
      tensor::EmptyOp::create(b, padded, element),
      SmallVector<OpFoldResult>(shape.size(), b.getIndexAttr(0)), shape,
      SmallVector<OpFoldResult>(shape.size(), b.getIndexAttr(1)));
}

/// The views between a shard of `coarse` and a stack of shards of `fine`.
/// Returns nothing unless both layouts are even, or padding makes them so.
std::optional<StackViews> StepLowering::findViews(const Layout &coarse,
                                                  const Layout &fine) {
  if (!paddedDim && (!isEvenIn(coarse) || !isEvenIn(fine)))
    return std::nullopt;
  StackViews views;
  views.permutation.resize(step.axes.size());
  views.stackGroups.emplace_back(
      llvm::to_vector(llvm::seq<int64_t>(step.axes.size())));
  for (auto [wide, narrow, extent] :
       llvm::zip_equal(coarse.dims, fine.dims, block)) {
    ReassociationIndices &shardGroup = views.shardGroups.emplace_back();
    ReassociationIndices &stackGroup = views.stackGroups.emplace_back();
    auto addDim = [&](OpFoldResult length) {
      shardGroup.push_back(static_cast<int64_t>(views.shardShape.size()));
      views.shardShape.push_back(length);
      return shardGroup.back();
    };
    auto addBlockDim = [&](OpFoldResult length) {
      stackGroup.push_back(static_cast<int64_t>(views.permutation.size()));
      views.permutation.push_back(addDim(length));
    };
    bool isSplit = narrow.axes.size() > wide.axes.size();
    int64_t outer = isSplit ? narrow.outer : 1;
    if (outer != 1)
      addBlockDim(b.getIndexAttr(outer));
    if (isSplit)
      for (unsigned axis : llvm::drop_begin(narrow.axes, wide.axes.size()))
        views.permutation[llvm::find(step.axes, axis) - step.axes.begin()] =
            addDim(b.getIndexAttr(tensor.mesh[axis]));
    addBlockDim(outer == 1
                    ? extent
                    : b.getIndexAttr(*getConstantIntValue(extent) / outer));
  }
  views.stackShape = applyPermutation(views.shardShape, views.permutation);
  return views;
}

/// A reassociation that folds each dimension of static size 1 into a neighbor.
static SmallVector<ReassociationIndices>
groupUnitDims(ArrayRef<OpFoldResult> shape) {
  SmallVector<ReassociationIndices> groups(1);
  bool isTaken = false;
  for (auto [dim, size] : llvm::enumerate(shape)) {
    if (!isOneInteger(size) && std::exchange(isTaken, true))
      groups.emplace_back();
    groups.back().push_back(static_cast<int64_t>(dim));
  }
  return groups;
}

/// Transposes `value` from the shape `before` to the shape `after`. If only
/// dimensions of size 1 change places, as for a batch of one sequence, no
/// element moves and this builds a view.
Value StepLowering::transpose(Value value, ArrayRef<OpFoldResult> before,
                              ArrayRef<OpFoldResult> after,
                              ArrayRef<int64_t> permutation) {
  if (isIdentityPermutation(permutation))
    return value;
  auto longer = llvm::filter_to_vector(
      permutation, [&](int64_t dim) { return !isOneInteger(before[dim]); });
  if (!llvm::is_sorted(longer))
    return linalg::TransposeOp::create(
               b, value, tensor::EmptyOp::create(b, after, element),
               permutation)
        ->getResult(0);
  value = tensor::CollapseShapeOp::create(b, value, groupUnitDims(before));
  return tensor::ExpandShapeOp::create(b, typeOf(after), value,
                                       groupUnitDims(after), after);
}

Value StepLowering::rearrange(Value value, const StackViews &views,
                              bool toStack) {
  ArrayRef<OpFoldResult> before = toStack ? views.shardShape : views.stackShape;
  ArrayRef<OpFoldResult> after = toStack ? views.stackShape : views.shardShape;
  if (cast<ShapedType>(value.getType()).getRank() != std::ssize(before))
    value = tensor::ExpandShapeOp::create(
        b, typeOf(before), value,
        toStack ? views.shardGroups : views.stackGroups, before);
  value = transpose(value, before, after,
                    toStack ? views.permutation
                            : invertPermutationVector(views.permutation));
  ArrayRef<ReassociationIndices> groups =
      toStack ? views.stackGroups : views.shardGroups;
  if (groups.size() == after.size())
    return value;
  return tensor::CollapseShapeOp::create(b, value, groups);
}

/// Pads `shard` to the shape of a block. If `stacked`, splits it into a stack
/// of padded blocks, one for each rank of the group.
Value StepLowering::pad(Value shard, bool stacked) {
  if (!stacked && isEvenIn(from))
    return shard;
  if (paddedDim)
    return extend(shard, from, block[*paddedDim]);
  return gather(
      shard, stacked ? stackShape() : block, b.getZeroAttr(element),
      [&](ValueRange at) {
        ShardBuilder me = self();
        ShardBuilder receiver =
            stacked ? me.forGroupRank(step.axes, at.front()) : me;
        Source source = {at.take_back(block.size())};
        for (auto [dim, index, before, after, size] :
             llvm::enumerate(source.indices, from.dims, to.dims, sizes)) {
          bool isSplit = stacked && after.axes.size() > before.axes.size();
          const DimSplit &narrow = isSplit ? after : before;
          if (!isEvenIn(narrow, dim))
            source.conditions.push_back(
                isBelow(index, (isSplit ? receiver : me).extent(narrow, size)));
          if (isSplit)
            index =
                me.toLocal(before, size, receiver.toGlobal(after, size, index));
        }
        return source;
      });
}

Value StepLowering::stack(Value shard) {
  if (paddedDim) {
    OpFoldResult length = block[*paddedDim];
    int64_t ranks = groupSize(tensor.mesh, step.axes);
    if (auto value = dyn_cast<Value>(length))
      length = arith::MulIOp::create(b, value,
                                     arith::ConstantIndexOp::create(b, ranks))
                   .getResult();
    else
      length = b.getIndexAttr(getConstantIntValue(length).value_or(0) * ranks);
    shard = extend(shard, from, length);
  }
  if (std::optional<StackViews> views = findViews(from, to))
    return rearrange(shard, *views, /*toStack=*/true);
  return pad(shard, /*stacked=*/true);
}

Value StepLowering::unstack(Value stack) {
  if (std::optional<StackViews> views = findViews(to, from))
    return crop(rearrange(stack, *views, /*toStack=*/false));
  return gather(stack, shapeOf(to), TypedAttr(), [&](ValueRange at) {
    ShardBuilder me = self(), sender = self();
    Source source = {at};
    for (auto [index, before, after, size] :
         llvm::zip_equal(source.indices, from.dims, to.dims, sizes)) {
      if (before.axes.size() <= after.axes.size())
        continue;
      Value global = me.toGlobal(after, size, index);
      sender.setToOwner(before, size, global);
      index = sender.toLocal(before, size, global);
    }
    source.indices.insert(source.indices.begin(), sender.groupRank(step.axes));
    return source;
  });
}

/// Lowers a rebalance to an all-to-all. The block for another rank starts at
/// the first row that this rank holds and that rank needs. Rows that stay on
/// this rank are read from `shard`, not from the received stack.
Value StepLowering::rebalance(Value shard) {
  unsigned dim = getRebalanceDim(from, step);
  const DimSplit &before = from.dims[dim], &after = to.dims[dim];
  OpFoldResult size = sizes[dim];
  block[dim] = b.getIndexAttr(getBlockShape(from, step, tensor)[dim]);
  auto firstShared = [&](ShardBuilder &sender,
                         ShardBuilder &receiver) -> Value {
    Value zero = arith::ConstantIndexOp::create(b, 0);
    Value held = sender.toGlobal(before, size, zero);
    return arith::MaxSIOp::create(b, held,
                                  receiver.toGlobal(after, size, zero));
  };

  Value sent =
      gather(shard, stackShape(), b.getZeroAttr(element), [&](ValueRange at) {
        ShardBuilder me = self(),
                     receiver = me.forGroupRank(step.axes, at.front());
        Source source = {at.drop_front()};
        Value global = arith::AddIOp::create(b, firstShared(me, receiver),
                                             source.indices[dim]);
        source.indices[dim] = me.toLocal(before, size, global);
        for (auto [other, index, split] :
             llvm::enumerate(source.indices, from.dims))
          if (other == dim || !isEvenIn(split, other))
            source.conditions.push_back(
                isBelow(index, me.extent(split, sizes[other])));
        return source;
      });
  Value received =
      communicate<collective::AllToAllOp>(sent, typeOf(stackShape()));

  return buildFromIndices(b, shapeOf(to), element, [&](ValueRange at) -> Value {
    ShardBuilder me = self(), sender = self();
    Value global = me.toGlobal(after, size, at[dim]);
    sender.setToOwner(before, size, global);
    SmallVector<Value> kept(at), fromSender(at);
    kept[dim] = me.toLocal(before, size, global);
    fromSender[dim] = arith::SubIOp::create(b, global, firstShared(sender, me));
    fromSender.insert(fromSender.begin(), sender.groupRank(step.axes));
    auto read = [&](Value source, ValueRange indices) {
      scf::YieldOp::create(
          b, tensor::ExtractOp::create(b, source, indices).getResult());
    };
    return scf::IfOp::create(
               b, me.holds(before, size, global),
               [&](OpBuilder &, Location) { read(shard, kept); },
               [&](OpBuilder &, Location) { read(received, fromSender); })
        .getResult(0);
  });
}

Value StepLowering::lower(Value shard) {
  using namespace collective;
  if (llvm::is_contained(tensor.shape, 0))
    return tensor::EmptyOp::create(b, shapeOf(to), element);
  // Along each dimension, a block is as long as the largest shard of whichever
  // layout splits it more finely.
  for (auto [before, after, size] : llvm::zip_equal(from.dims, to.dims, sizes))
    block.push_back(self().largestExtent(
        after.axes.size() > before.axes.size() && step.kind != StepKind::Permute
            ? after
            : before,
        size));
  if (step.kind == StepKind::AllGather ||
      step.kind == StepKind::ReduceScatter) {
    auto [coarse, fine] = step.kind == StepKind::AllGather
                              ? std::pair<Layout, Layout>(to, from)
                              : std::pair<Layout, Layout>(from, to);
    // The blocks are then as long as the group's largest shard, not the mesh's.
    paddedDim = findPaddedDim(coarse, fine);
    if (paddedDim)
      block[*paddedDim] =
          self().largestExtent({step.axes, 1, fine.dims[*paddedDim].unit},
                               shapeOf(coarse)[*paddedDim]);
  }
  switch (step.kind) {
  case StepKind::Local:
    return lowerLocal(shard);
  case StepKind::AllReduce:
    return reduce<AllReduceOp>(shard, cast<ShapedType>(shard.getType()));
  case StepKind::AllGather:
    return unstack(communicate<AllGatherOp>(pad(shard, /*stacked=*/false),
                                            typeOf(stackShape())));
  case StepKind::ReduceScatter:
    return crop(reduce<ReduceScatterOp>(stack(shard), typeOf(block)));
  case StepKind::AllToAll:
    return unstack(communicate<AllToAllOp>(stack(shard), typeOf(stackShape())));
  case StepKind::Rebalance:
    return rebalance(shard);
  case StepKind::Permute:
    return crop(communicate<PermuteOp>(
        pad(shard, /*stacked=*/false), typeOf(block),
        b.getDenseI64ArrayAttr(getPermuteSources(from, step, tensor.mesh))));
  }
  llvm_unreachable("unknown step");
}

Value dtensor::lowerStep(ImplicitLocOpBuilder &builder, Value shard,
                         RankedTensorType from, ArrayRef<OpFoldResult> shape,
                         const Step &step, StringAttr reason) {
  return StepLowering(builder, from, shape, step, reason).lower(shard);
}
