//===- RowNest.cpp - The sweeps of a dispatch as loops --------------------===//

#include "Codegen/RowNest.h"

#include "Codegen/BodyTranslator.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "llvm/ADT/IntEqClasses.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

SmallVector<RowNest::Use, 4> RowNest::Sweep::getReduced() const {
  return llvm::filter_to_vector<4>(
      outputs, [](const Use &output) { return output.combiner; });
}

namespace {

/// Puts the rows, and then the columns of each nest, in one list of loops, so
/// that each access gets a stride for all of them.
class RowNestReader {
public:
  RowNestReader(kernel::DispatchOp op, const HostValues &values,
                CodeBuilder &host)
      : op(op), values(values), host(host), rank(op.getRank().value_or(0)),
        generics(getSweeps(*op.getBody())) {}

  FailureOr<RowNest> read();

private:
  bool hasColumns(AffineMap map) const {
    return llvm::any_of(llvm::seq<size_t>(rank, map.getNumDims()),
                        [&](size_t loop) { return map.isFunctionOfDim(loop); });
  }
  LogicalResult readLoops();
  LogicalResult readSweep(size_t index);
  /// Moves the columns in `map` to where those of `sweep` are in `loops`.
  AffineMap renumber(AffineMap map, const RowNest::Sweep &sweep) const;
  FailureOr<size_t> readInput(OpOperand &input, const RowNest::Sweep &sweep);
  LogicalResult readOutput(OpOperand &output, size_t index);
  /// If `map` has a `row floordiv n`, notes the tile and leaves just the row.
  FailureOr<AffineMap> untile(GenericOp generic, AffineMap map);
  bool isScratch(Value result) const;
  void makeNests();

  kernel::DispatchOp op;
  const HostValues &values;
  CodeBuilder &host;
  size_t rank;
  SmallVector<GenericOp> generics;

  RowNest rows;
  SmallVector<Loop> loops;
  /// Where the columns of each nest begin in `loops`.
  SmallVector<size_t> firstColumns;
  SmallVector<Access, 4> accesses;
  DenseMap<std::pair<Value, AffineMap>, size_t> known;
  /// The loop that is tiled, and the rows in a tile.
  std::optional<std::pair<unsigned, int64_t>> tiling;
};

} // namespace

LogicalResult RowNestReader::readLoops() {
  auto own = llvm::map_to_vector<0>(
      generics, [&](GenericOp generic) { return getLoops(generic, values); });
  auto areAlike = [](ArrayRef<Loop> a, ArrayRef<Loop> b, bool mustProve) {
    return llvm::equal(a, b, [&](const Loop &x, const Loop &y) {
      return x.extent == y.extent || (!mustProve && (!x.extent.getConstant() ||
                                                     !y.extent.getConstant()));
    });
  };
  // Two sweeps have the same columns if one reads those of the other.
  llvm::IntEqClasses alike(generics.size());
  for (auto [index, generic] : llvm::enumerate(generics)) {
    ArrayRef<Loop> all = own[index];
    if (all.size() < rank ||
        !areAlike(all.take_front(rank), ArrayRef(own[0]).take_front(rank),
                  false))
      return generic.emitOpError(
          "has other rows than the dispatch's rank says");
    for (size_t earlier : llvm::seq(index)) {
      bool reads =
          llvm::any_of(generic.getDpsInputOperands(), [&](OpOperand *use) {
            return use->get().getDefiningOp() == generics[earlier] &&
                   hasColumns(generic.getMatchingIndexingMap(use));
          });
      if (areAlike(all.drop_front(rank),
                   ArrayRef(own[earlier]).drop_front(rank),
                   /*mustProve=*/!reads))
        alike.join(earlier, index);
    }
  }
  for (auto [index, generic] : llvm::enumerate(generics)) {
    if (index == 0)
      loops.assign(own[0].begin(), own[0].begin() + rank);
    RowNest::Sweep &sweep = rows.sweeps.emplace_back();
    sweep.body = generic.getBody();
    if (size_t leader = alike.findLeader(index); leader != index) {
      sweep.nest = rows.sweeps[leader].nest;
    } else if (own[index].size() > rank) {
      sweep.nest = firstColumns.size();
      firstColumns.push_back(loops.size());
      loops.append(own[index].begin() + rank, own[index].end());
    }
  }
  if (firstColumns.empty())
    return op.emitOpError("needs a sweep that has columns");
  return success();
}

AffineMap RowNestReader::renumber(AffineMap map,
                                  const RowNest::Sweep &sweep) const {
  auto dims =
      llvm::map_to_vector(llvm::seq(map.getNumDims()), [&](size_t loop) {
        size_t shift =
            loop < rank ? 0 : firstColumns[sweep.nest.value_or(0)] - rank;
        return getAffineDimExpr(loop + shift, map.getContext());
      });
  return map.replaceDimsAndSymbols(dims, {}, loops.size(), 0);
}

FailureOr<size_t> RowNestReader::readInput(OpOperand &input,
                                           const RowNest::Sweep &sweep) {
  auto generic = cast<GenericOp>(input.getOwner());
  AffineMap own = generic.getMatchingIndexingMap(&input);
  AffineMap map = renumber(own, sweep);
  auto [entry, isNew] = known.try_emplace({input.get(), map}, accesses.size());
  if (!isNew)
    return entry->second;
  if (!isa<BlockArgument>(input.get()))
    return generic.emitOpError("must read operand ")
           << input.getOperandNumber()
           << " from outside the dispatch, or as an earlier sweep writes it";
  FailureOr<Access> access = addAccess(loops, input, map, values, host);
  if (failed(access))
    return failure();
  accesses.push_back(*access);
  rows.roles.emplace_back().nest = hasColumns(own) ? sweep.nest : std::nullopt;
  return entry->second;
}

FailureOr<AffineMap> RowNestReader::untile(GenericOp generic, AffineMap map) {
  SmallVector<AffineExpr> indices(map.getResults());
  for (AffineExpr &index : indices) {
    if (index.getKind() != AffineExprKind::FloorDiv)
      continue;
    auto quotient = cast<AffineBinaryOpExpr>(index);
    auto loop = dyn_cast<AffineDimExpr>(quotient.getLHS());
    auto count = dyn_cast<AffineConstantExpr>(quotient.getRHS());
    if (!loop || loop.getPosition() >= rank || !count || count.getValue() < 1 ||
        (tiling && *tiling != std::pair(loop.getPosition(), count.getValue())))
      return generic.emitOpError("must tile one loop of the rows, as the "
                                 "other sweeps do");
    tiling = {loop.getPosition(), count.getValue()};
    index = loop;
  }
  return AffineMap::get(map.getNumDims(), 0, indices, map.getContext());
}

/// A view of the workspace stands for an allocation, so no other value aliases
/// it while it is live.
bool RowNestReader::isScratch(Value result) const {
  auto init = dyn_cast<BlockArgument>(kernel::getDestination(result)->get());
  Value buffer = init ? op->getOperand(init.getArgNumber()) : nullptr;
  return buffer && buffer.getDefiningOp<memref::ViewOp>() && buffer.hasOneUse();
}

LogicalResult RowNestReader::readOutput(OpOperand &output, size_t index) {
  GenericOp generic = generics[index];
  RowNest::Sweep &sweep = rows.sweeps[index];
  AffineMap original = generic.getMatchingIndexingMap(&output);
  FailureOr<AffineMap> map = untile(generic, original);
  if (failed(map))
    return failure();
  llvm::SmallBitVector unused = getUnusedDimsBitVector(*map);
  bool isReduced = unused.any(), isColumnSum = *map != original;
  if (!map->dropZeroResults().isProjectedPermutation() ||
      (isReduced &&
       (unused.find_first() != static_cast<int>(rank) || hasColumns(*map))) ||
      (isColumnSum && !hasColumns(*map)))
    return generic.emitOpError("must write one element for each row or each "
                               "column, not ")
           << AffineMapAttr::get(original);

  BlockArgument old = generic.getMatchingBlockArgument(&output);
  Operation *combiner =
      kernel::findCombiner(old, generic.getMatchingYieldValue(&output)->get());
  GenericOp fill = getInitFill(output);
  if ((isReduced || isColumnSum) && (!combiner || !fill))
    return generic.emitOpError(
        "must reduce by an associative op, starting from a fill");
  if (!isReduced && !isColumnSum && !old.use_empty()) {
    // A sweep over the columns may run twice, so it must not update them.
    if (sweep.nest)
      return generic.emitOpError("cannot read the old value of its result");
    FailureOr<size_t> access = readInput(output, sweep);
    if (failed(access))
      return failure();
    sweep.inputs.push_back({old, *access});
  }

  AffineMap renumbered = renumber(*map, sweep);
  FailureOr<Access> access = addAccess(loops, output, renumbered, values, host);
  if (failed(access))
    return failure();
  if (isColumnSum && !access->pointer)
    return generic.emitOpError("must sum its tiles into an out");
  if (fill)
    access->initial = values.getScalar(getFillValue(fill));
  Value result = generic.getTiedOpResult(&output);
  if (isColumnSum)
    sweep.inputs.push_back({old, accesses.size()});
  else
    known[{result, renumbered}] = accesses.size();
  sweep.outputs.push_back(
      {old, accesses.size(), isReduced ? combiner : nullptr});
  accesses.push_back(*access);
  rows.roles.push_back({hasColumns(*map) ? sweep.nest : std::nullopt, index,
                        /*isIndex=*/false, isScratch(result), isColumnSum});
  return success();
}

LogicalResult RowNestReader::readSweep(size_t index) {
  GenericOp generic = generics[index];
  RowNest::Sweep &sweep = rows.sweeps[index];
  if (failed(BodyTranslator::verify(*sweep.body)))
    return failure();
  for (OpOperand *input : generic.getDpsInputOperands()) {
    if (!generic.payloadUsesValueFromOperand(input))
      continue;
    FailureOr<size_t> access = readInput(*input, sweep);
    if (failed(access))
      return failure();
    sweep.inputs.push_back({generic.getMatchingBlockArgument(input), *access});
  }
  for (OpOperand &output : generic.getDpsInitsMutable())
    if (failed(readOutput(output, index)))
      return failure();
  generic.walk([&](linalg::IndexOp position) {
    size_t loop = position.getDim();
    std::optional<size_t> nest = loop < rank ? std::nullopt : sweep.nest;
    sweep.inputs.push_back({position, accesses.size()});
    accesses.push_back(addIndexAccess(
        loops, position, nest ? firstColumns[*nest] + loop - rank : loop));
    rows.roles.push_back({nest, std::nullopt, /*isIndex=*/true});
  });
  return success();
}

void RowNestReader::makeNests() {
  std::optional<Loop> inTile;
  if (tiling) {
    auto [tiled, count] = *tiling;
    rows.tile = {accesses.size(), loops[tiled].extent};
    accesses.push_back(addIndexAccess(loops, nullptr, tiled));
    rows.roles.push_back({std::nullopt, std::nullopt, /*isIndex=*/true});
    Loop &tiles = loops[tiled];
    inTile = Loop{count, tiles.strides};
    tiles.extent = Size(host.ceilDiv(host.i64(tiles.extent), host.i64(count)));
    for (auto [role, outer, inner] :
         llvm::zip_equal(rows.roles, tiles.strides, inTile->strides))
      if (role.isColumnSum)
        inner = 0;
      else
        outer = outer * count;
  }
  LoopNest common;
  common.follow(op.getStrategyAttr());
  common.accesses = accesses;
  common.parallel.assign(loops.begin(), loops.begin() + rank);
  mergeNeighbours(common.parallel);
  if (inTile)
    common.parallel.push_back(*inTile);
  firstColumns.push_back(loops.size());
  for (auto [begin, end] :
       llvm::zip(firstColumns, llvm::drop_begin(firstColumns))) {
    LoopNest &nest = rows.nests.emplace_back(common);
    nest.carried.assign(loops.begin() + begin, loops.begin() + end);
    mergeNeighbours(nest.carried);
  }
}

FailureOr<RowNest> RowNestReader::read() {
  if (failed(readLoops()))
    return failure();
  for (size_t index : llvm::seq(generics.size()))
    if (failed(readSweep(index)))
      return failure();
  makeNests();
  return std::move(rows);
}

FailureOr<RowNest> RowNest::get(kernel::DispatchOp op, const HostValues &values,
                                CodeBuilder &host) {
  return RowNestReader(op, values, host).read();
}
