//===- BuildSweeps.cpp - From a group of generics to a dispatch -----------===//
//
// Members that can run at the same time, over the same columns, are merged into
// one generic.
//
// A sum over all the rows would need every thread group to take part. So a
// group adds up a tile of consecutive rows, and a small generic after the
// dispatch adds up the tiles. That keeps the order of the terms fixed.
//
//===----------------------------------------------------------------------===//

#include "LoopGroup.h"

#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

#include <map>

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;
using AxisSet = LoopGroup::AxisSet;
using Member = LoopGroup::Member;

/// Up to `wantedTiles` tiles keep a GPU busy, and more would only add partial
/// sums. With fewer than `minTileRows` rows, those move more than fusion saves.
static constexpr int64_t wantedTiles = 512, minTileRows = 4, maxTileRows = 32;

/// Marks the loops that some of `outputs` does not tell apart as reductions.
static SmallVector<utils::IteratorType>
getIterators(size_t numLoops, ArrayRef<AffineMap> outputs) {
  return llvm::map_to_vector(llvm::seq(numLoops), [&](unsigned loop) {
    bool isParallel = llvm::all_of(outputs, [&](AffineMap map) {
      return llvm::is_contained(map.getResults(),
                                getAffineDimExpr(loop, map.getContext()));
    });
    return isParallel ? utils::IteratorType::parallel
                      : utils::IteratorType::reduction;
  });
}

namespace mlir::dtensor {

class SweepsBuilder {
public:
  SweepsBuilder(LoopGroup &group, const Gap &gap)
      : group(group), gap(gap), end(gap.makeRoom()), rewriter(end),
        rows(group.rows.value_or(0)) {}

  kernel::DispatchOp build();

private:
  /// A sum over the rows, which still has to be taken over the tiles.
  struct ColumnSum {
    const Member *member;
    OpOperand *output;
    Value tiles;
  };

  /// Lists the members of each sweep, in an order in which sweeps can run.
  SmallVector<SmallVector<const Member *>> schedule() const;
  /// For each axis, its position among the loops of a sweep with `columns`.
  SmallVector<AffineExpr> getPositions(AxisSet columns) const;
  /// Makes the init and the indices for the sums of each tile.
  std::pair<Value, AffineMap> prepareTiles(const Member &member,
                                           OpOperand &output);
  void addUpTiles(const ColumnSum &sum);
  void cloneBody(OpBuilder &builder, const Member &member,
                 ArrayRef<AffineExpr> positions, IRMapping &mapping);
  GenericOp buildSweep(ArrayRef<const Member *> members);
  /// Makes the pieces of one tensor take their slices before any is inserted,
  /// and returns the insertions.
  SmallVector<Operation *> unchainPieces();
  /// Moves `op` to the end of the future body.
  void append(Operation *op) {
    op->moveBefore(end);
    body.push_back(op);
  }

  LoopGroup &group;
  const Gap &gap;
  Operation *end;
  IRRewriter rewriter;
  AxisSet rows;
  SmallVector<Operation *> body;
  SmallVector<ColumnSum> columnSums;
};

} // namespace mlir::dtensor

SmallVector<SmallVector<const Member *>> SweepsBuilder::schedule() const {
  // Sweeps over the columns take the odd stages, and work on a row's scalars
  // the even ones.
  DenseMap<Operation *, unsigned> stages;
  std::map<std::pair<unsigned, AxisSet>, SmallVector<const Member *>> sweeps;
  for (Operation *op : gap.ordered) {
    const Member *member = group.findMember(op);
    if (!member)
      continue;
    unsigned stage = 0;
    for (Value input : member->op.getInputs())
      if (const Member *producer = group.findMember(input.getDefiningOp()))
        stage = std::max(stage, stages[producer->op] +
                                    (producer->getAxes(*kernel::getDestination(
                                         input)) != producer->axes));
    AxisSet columns = member->axes & ~rows;
    stage += stage % 2 != (columns != 0);
    stages[op] = stage;
    sweeps[{stage, columns}].push_back(member);
  }
  return llvm::to_vector(llvm::make_second_range(sweeps));
}

SmallVector<AffineExpr> SweepsBuilder::getPositions(AxisSet columns) const {
  MLIRContext *context = rewriter.getContext();
  SmallVector<AffineExpr> positions(LoopGroup::maxAxes,
                                    getAffineConstantExpr(0, context));
  unsigned next = 0;
  for (AxisSet set : {rows, columns})
    for (unsigned axis : group.sort(set))
      positions[axis] = getAffineDimExpr(next++, context);
  return positions;
}

std::pair<Value, AffineMap> SweepsBuilder::prepareTiles(const Member &member,
                                                        OpOperand &output) {
  SmallVector<unsigned> order = group.sort(rows);
  unsigned tiled = *llvm::max_element(order, [&](unsigned a, unsigned b) {
    return group.axes[a].typical < group.axes[b].typical;
  });
  int64_t tileRows = minTileRows;
  while (tileRows < maxTileRows &&
         group.count(rows) > static_cast<double>(tileRows * wantedTiles))
    tileRows *= 2;
  llvm::append_range(order, group.sort(member.axes & ~rows));

  ImplicitLocOpBuilder builder(member.op.getLoc(), end);
  // A size that differs between ranks is read from where it comes from.
  auto resolve = [&](AffineDimExpr identifier) -> Value {
    auto [value, dim] = group.shapes->getUnknown(identifier);
    return dim ? tensor::DimOp::create(builder, value, *dim) : value;
  };
  SizeBuilder sizeBuilder(builder, builder.getLoc(), *group.shapes,
                          group.shapes->getArguments(), resolve);
  SmallVector<OpFoldResult> sizes;
  SmallVector<AffineExpr> indices;
  for (unsigned axis : order) {
    int64_t step = axis == tiled ? tileRows : 1;
    AffineExpr size = group.axes[axis].size.ceilDiv(step);
    auto constant = dyn_cast<AffineConstantExpr>(size);
    if (constant)
      sizes.push_back(builder.getIndexAttr(constant.getValue()));
    else // Memory planning can bound this division for any rank.
      sizes.push_back(builder.createOrFold<arith::DivUIOp>(
          sizeBuilder.build(group.axes[axis].size + (step - 1)),
          arith::ConstantIndexOp::create(builder, step)));
    indices.push_back(builder.getAffineDimExpr(axis).floorDiv(step));
  }
  Operation *combiner =
      member.op.getMatchingYieldValue(&output)->get().getDefiningOp();
  Value identity = arith::ConstantOp::create(
      builder, arith::getNeutralElement(combiner).value_or(nullptr));
  Value init =
      buildFill(builder, identity,
                tensor::EmptyOp::create(builder, sizes, identity.getType()));
  append(init.getDefiningOp());
  return {init,
          AffineMap::get(LoopGroup::maxAxes, 0, indices, builder.getContext())};
}

void SweepsBuilder::addUpTiles(const ColumnSum &sum) {
  GenericOp original = sum.member->op;
  size_t numLoops = llvm::popcount(sum.member->axes);
  AffineMap map =
      sum.member->getIndices(*sum.output)
          .replaceDimsAndSymbols(getPositions(sum.member->axes & ~rows), {},
                                 numLoops, 0);
  Operation *combiner =
      original.getMatchingYieldValue(sum.output)->get().getDefiningOp();
  Value init = sum.output->get();
  rewriter.setInsertionPoint(end);
  auto total = GenericOp::create(
      rewriter, original.getLoc(), init.getType(), sum.tiles, init,
      {rewriter.getMultiDimIdentityMap(numLoops), map},
      getIterators(numLoops, map),
      [&](OpBuilder &builder, Location loc, ValueRange elements) {
        Operation *combined = builder.clone(*combiner);
        combined->setOperands(elements);
        linalg::YieldOp::create(builder, loc, combined->getResults());
      });
  original.getTiedOpResult(sum.output).replaceAllUsesWith(total.getResult(0));
}

void SweepsBuilder::cloneBody(OpBuilder &builder, const Member &member,
                              ArrayRef<AffineExpr> positions,
                              IRMapping &mapping) {
  for (Operation &op : member.op.getBody()->without_terminator()) {
    builder.clone(op, mapping)->walk([&](linalg::IndexOp index) {
      AffineExpr loop = member.loops[index.getDim()].replaceDims(positions);
      if (auto dim = dyn_cast<AffineDimExpr>(loop))
        return index.setDim(dim.getPosition());
      OpBuilder before(index);
      Value zero = arith::ConstantIndexOp::create(before, index.getLoc(), 0);
      if (isa<linalg::IndexOp>(op))
        mapping.map(op.getResult(0), zero);
      index.replaceAllUsesWith(zero);
      index.erase();
    });
  }
}

GenericOp SweepsBuilder::buildSweep(ArrayRef<const Member *> members) {
  AxisSet all = members.front()->axes;
  size_t numLoops = llvm::popcount(all);
  SmallVector<AffineExpr> positions = getPositions(all & ~rows);
  auto isMerged = [&](Value tensor) {
    return llvm::is_contained(members,
                              group.findMember(tensor.getDefiningOp()));
  };

  SmallVector<Value> inputs, inits;
  SmallVector<AffineMap> maps;
  SmallVector<BlockArgument> arguments;
  auto addOperand = [&](const Member &member, OpOperand &operand,
                        AffineMap indices) {
    maps.push_back(indices.replaceDimsAndSymbols(positions, {}, numLoops, 0));
    arguments.push_back(member.op.getMatchingBlockArgument(&operand));
  };
  for (const Member *member : members) {
    for (OpOperand *input : member->op.getDpsInputOperands()) {
      if (isMerged(input->get()))
        continue;
      inputs.push_back(input->get());
      addOperand(*member, *input, member->getIndices(*input));
    }
  }
  size_t firstSum = columnSums.size();
  for (const Member *member : members) {
    for (OpOperand &output : member->op.getDpsInitsMutable()) {
      Value init = output.get();
      AffineMap indices = member->getIndices(output);
      GenericOp fill = getStartingFill(output);
      if (rows & ~member->getAxes(output)) {
        std::tie(init, indices) = prepareTiles(*member, output);
        columnSums.push_back({member, &output, init});
      } else if (fill && member->getAxes(output) == all) {
        // The reduction has one term.
        member->op.getMatchingBlockArgument(&output).replaceAllUsesWith(
            getFillValue(fill));
        init = fill.getOutputs().front();
        output.set(init);
        group.shapes->erase(fill);
      } else if (fill) {
        append(fill);
      }
      inits.push_back(init);
      addOperand(*member, output, indices);
    }
  }

  auto buildBody = [&](OpBuilder &builder, Location loc, ValueRange elements) {
    IRMapping mapping;
    mapping.map(arguments, elements);
    SmallVector<Value> yielded;
    for (const Member *member : members) {
      for (OpOperand *input : member->op.getDpsInputOperands())
        if (isMerged(input->get()))
          mapping.map(member->op.getMatchingBlockArgument(input),
                      mapping.lookup(input->get()));
      cloneBody(builder, *member, positions, mapping);
      for (auto [result, value] : llvm::zip_equal(
               member->op->getResults(),
               member->op.getBody()->getTerminator()->getOperands())) {
        yielded.push_back(mapping.lookupOrDefault(value));
        mapping.map(result, yielded.back());
      }
    }
    linalg::YieldOp::create(builder, loc, yielded);
  };
  rewriter.setInsertionPoint(end);
  auto sweep = GenericOp::create(
      rewriter, members.back()->op.getLoc(), ValueRange(inits).getTypes(),
      inputs, inits, maps,
      getIterators(numLoops, ArrayRef(maps).take_back(inits.size())),
      buildBody);

  // Later members must still see which member computes their inputs, so only
  // the uses outside this sweep change.
  auto next = sweep.getResults().begin();
  for (const Member *member : members) {
    for (OpOperand &output : member->op.getDpsInitsMutable()) {
      if (rows & ~member->getAxes(output))
        columnSums[firstSum++].tiles = *next++;
      else
        member->op.getTiedOpResult(&output).replaceUsesWithIf(
            *next++, [&](OpOperand &use) {
              return !llvm::is_contained(members,
                                         group.findMember(use.getOwner()));
            });
    }
  }
  return sweep;
}

SmallVector<Operation *> SweepsBuilder::unchainPieces() {
  SmallVector<Piece> pieces;
  for (Operation *op : gap.ordered)
    if (group.findMember(op))
      if (std::optional<Piece> piece = Piece::match(cast<GenericOp>(op));
          piece && (group.findMember(piece->getPrevious()) ||
                    llvm::is_contained(gap.ordered, piece->insertion)))
        pieces.push_back(*piece);
  DenseMap<Operation *, Value> bases;
  SmallVector<Operation *> insertions;
  for (auto [slice, insertion] : pieces) {
    if (Value base = bases.lookup(slice.getSource().getDefiningOp()))
      slice.getSourceMutable().set(base);
    bases[insertion] = slice.getSource();
    if (end == insertion)
      end = end->getNextNode();
    append(slice);
    insertions.push_back(insertion);
  }
  return insertions;
}

kernel::DispatchOp SweepsBuilder::build() {
  auto schedule = this->schedule();
  SmallVector<Operation *> insertions = unchainPieces();
  SmallVector<size_t> sweeps;
  for (ArrayRef<const Member *> members : schedule) {
    GenericOp sweep = buildSweep(members);
    sweeps.push_back(body.size());
    body.push_back(sweep);
  }
  for (Operation *insertion : insertions)
    append(insertion);
  Operation *last = body.back();
  for (const ColumnSum &sum : columnSums)
    addUpTiles(sum);
  for (Operation *op : llvm::reverse(gap.ordered))
    if (group.findMember(op))
      group.shapes->erase(op);

  Operation *after = last->getNextNode();
  SmallVector<Value> stored;
  for (size_t index : llvm::reverse(sweeps)) {
    auto sweep = cast<GenericOp>(body[index]);
    rewriter.setInsertionPoint(sweep);
    if (!isMultiplyAdd(sweep))
      sweep = linalg::deduplicateOperandsAndRemoveDeadResults(
                  rewriter, sweep, /*removeOutputs=*/true)
                  .value_or(sweep);
    body[index] = sweep;
    // A GPU keeps a row in registers or computes it again. For a CPU it is
    // cheaper to store it, since the row stays in the cache.
    for (OpOperand &output : sweep.getDpsInitsMutable())
      if (!group.options->isForGpu &&
          sweep.getNumLoops() > static_cast<unsigned>(llvm::popcount(rows)) &&
          coversOnce(sweep, &output))
        if (Value result = sweep.getTiedOpResult(&output);
            llvm::any_of(result.getUsers(), llvm::IsaPred<GenericOp>))
          stored.push_back(result);
  }
  // The fill of a result that was just dropped has no use.
  llvm::erase_if(body, [](Operation *op) { return isOpTriviallyDead(op); });
  rewriter.setInsertionPoint(after);
  kernel::DispatchOp dispatch = kernel::wrapInDispatch(rewriter, body, stored);
  if (group.rows)
    dispatch.setRank(llvm::popcount(rows));
  return dispatch;
}

kernel::DispatchOp LoopGroup::build(const Gap &gap) {
  return SweepsBuilder(*this, gap).build();
}
