//===- TransposeKernel.cpp - Elementwise nests that transpose -------------===//
//
// Threads normally follow a nest's last loop. An operand that is contiguous
// along another loop, called `across` here, would then be accessed a sector for
// each element. So a block takes a tile of the two loops, and such operands are
// staged in shared memory: threads follow `across` to copy them, and the last
// loop to run the body.
//
//===----------------------------------------------------------------------===//

#include "GPU/Kernels.h"
#include "dtensor/Support/ElementBytes.h"

using namespace mlir;
using namespace mlir::dtensor;

static constexpr int64_t tileSide = 64, maxTileBytes = 36 << 10;
/// Along a loop that is shorter than this, a strided access wastes little. A
/// nest with fewer points than a tile is done before a barrier would pay.
static constexpr int64_t minExtent = 4, minPoints = tileSide * tileSide;

/// The accesses that gain from staging if threads copy them along `across`.
static SmallVector<size_t> findStaged(const LoopNest &nest,
                                      const Loop &across) {
  SmallVector<size_t> staged;
  for (auto [index, access] : llvm::enumerate(nest.accesses)) {
    const Size &stride = nest.parallel.back().strides[index];
    bool isUpdated = index < nest.numOutputs && !access.value.use_empty();
    if (access.pointer && !isUpdated && across.strides[index] == 1 &&
        stride != 0 && stride != 1)
      staged.push_back(index);
  }
  return staged;
}

namespace {

class TiledNest {
public:
  TiledNest(Launcher &launcher, const LoopNest &nest, size_t acrossLoop);
  /// Returns false, with nothing launched, if no tile fits in shared memory.
  bool launch();

private:
  /// One of the tile's two loops.
  struct Side {
    size_t loop;
    int64_t length = 0;
    /// The variants for threads that follow this loop.
    KernelVariants variants = {};
  };
  /// Where a thread's vector is, in memory and in the staged tiles.
  struct Place {
    Position inMemory, inTile;
    Value isInside;
  };

  /// The length of a staged row. An odd number of 4-byte words spreads a column
  /// over the banks.
  int64_t getPitch(size_t access) const {
    return across.length + std::max<int64_t>(4 / getBytes(access), 1);
  }
  int64_t getBytes(size_t access) const {
    return getElementBytes(nest.accesses[access].value.getType());
  }
  int64_t getTileBytes(size_t access) const {
    return llvm::alignTo(last.length * getPitch(access) * getBytes(access),
                         vectorBytes);
  }
  int64_t getSharedBytes() const;
  bool chooseTile();
  int64_t getLanes(DeviceBuilder &builder, const Side &side) const {
    return builder.getLanes() > 1 ? side.variants.fast.lanes : 1;
  }
  /// Finds vector number `flat` of the tile, counting along `inner` first.
  Place locate(DeviceBuilder &builder, const Side &inner, Value flat);
  /// Copies the staged inputs to shared memory, or the outputs from there.
  void copy(DeviceBuilder &builder, Value thread, bool isInput);
  void emit(DeviceBuilder &builder);

  Launcher &launcher;
  const LoopNest &nest;
  Side across, last;
  SmallVector<size_t> staged;
  /// The nest with its staged accesses redirected to shared memory.
  LoopNest tiled;
  /// The tile's first position, followed by its first index along `across` and
  /// along `last`.
  Position origin;
};

} // namespace

TiledNest::TiledNest(Launcher &launcher, const LoopNest &nest,
                     size_t acrossLoop)
    : launcher(launcher), nest(nest), across{acrossLoop},
      last{nest.parallel.size() - 1},
      staged(findStaged(nest, nest.parallel[acrossLoop])), tiled(nest) {}

int64_t TiledNest::getSharedBytes() const {
  int64_t total = 0;
  for (size_t access : staged)
    total += getTileBytes(access);
  return total;
}

bool TiledNest::chooseTile() {
  auto fit = [&](const Side &side, int64_t most) {
    return fitPowerOfTwo(guess(nest.parallel[side.loop].extent), 1, most);
  };
  for (int64_t side = tileSide; side * side >= usualThreads; side /= 2) {
    // If one loop is short, the tile is longer along the other.
    across.length = fit(across, side * side / fit(last, side));
    last.length = fit(last, side * side / across.length);
    if (getSharedBytes() <= maxTileBytes)
      return true;
  }
  return false;
}

TiledNest::Place TiledNest::locate(DeviceBuilder &builder, const Side &inner,
                                   Value flat) {
  int64_t lanes = getLanes(builder, inner);
  Value vectors = builder.i64(inner.length / lanes);
  Value near = builder.mul(builder.rem(flat, vectors), builder.i64(lanes));
  Value far = builder.div(flat, vectors);

  Position start(ArrayRef(origin).drop_back(2));
  Place place{start, start, builder.integer(builder.getI1Type(), 1)};
  for (size_t access : staged)
    place.inTile[access] = builder.i64(0);
  for (auto [side, first] : llvm::zip_equal(std::array{&across, &last},
                                            ArrayRef(origin).take_back(2))) {
    const Loop &loop = nest.parallel[side->loop];
    Value index = side == &inner ? near : far;
    place.inMemory = advance(builder, place.inMemory, loop, index);
    place.inTile =
        advance(builder, place.inTile, tiled.parallel[side->loop], index);
    if (loop.extent.getConstant().value_or(1) % side->length != 0)
      place.isInside =
          builder.both(place.isInside, builder.less(builder.add(first, index),
                                                    builder.i64(loop.extent)));
  }
  return place;
}

void TiledNest::copy(DeviceBuilder &builder, Value thread, bool isInput) {
  NestBuilder memory(builder, launcher.context, nest);
  Lanes lanes{&nest.parallel[across.loop], getLanes(builder, across), nullptr};
  int64_t vectors = across.length * last.length / lanes.count;
  for (size_t access : staged) {
    if (isInput == (access < nest.numOutputs))
      continue;
    Type element = nest.accesses[access].value.getType();
    // A staged row is not aligned, so each lane gets its own address.
    auto getSlots = [&](const Place &place) {
      Value first = builder.address(tiled.accesses[access].pointer, element,
                                    place.inTile[access]);
      return lanes.count == 1
                 ? first
                 : builder.address(
                       first, element,
                       builder.iota(builder.getI64Type(), lanes.count));
    };
    Value zero = builder.broadcast(
        builder.zero(CodeBuilder::getRegisterType(element)), lanes.count);
    // All loads come before the first store, so that they overlap.
    SmallVector<std::pair<Place, Value>, 0> loaded;
    for (int64_t first = 0; first < vectors; first += builder.getThreads()) {
      Place place =
          locate(builder, across, builder.add(thread, builder.i64(first)));
      Values value = builder.when(place.isInside, zero, [&] {
        return Values{
            isInput ? memory.load(access, place.inMemory, lanes)
                    : builder.load(getSlots(place), element, lanes.count)};
      });
      loaded.emplace_back(place, value[0]);
    }
    for (const auto &[place, value] : loaded)
      builder.when(place.isInside, [&] {
        isInput ? builder.store(value, getSlots(place), element)
                : memory.store(access, place.inMemory, lanes, value);
      });
  }
}

void TiledNest::emit(DeviceBuilder &builder) {
  Value shared = builder.getShared(getSharedBytes());
  for (size_t access : staged) {
    tiled.accesses[access].pointer = shared;
    tiled.parallel.back().strides[access] = getPitch(access);
    shared = builder.address(shared, builder.getI8Type(),
                             builder.i64(getTileBytes(access)));
  }
  SmallVector<Loop, 4> tiles(nest.parallel);
  for (auto [index, loop] : llvm::enumerate(tiles)) {
    loop.strides.append({index == across.loop, index == last.loop});
    if (index == across.loop || index == last.loop)
      loop = builder.makeChunks(loop, index == last.loop ? last.length
                                                         : across.length)[0];
  }

  Lanes lanes{&tiled.parallel.back(), getLanes(builder, last), nullptr};
  int64_t points = across.length * last.length;
  ThreadGroups block{std::min(usualThreads, points / builder.getLanes())};
  auto runTile = [&](const GroupLane &groupLane) {
    origin = builder.locate(tiles,
                            Position(nest.accesses.size() + 2, builder.i64(0)),
                            groupLane.item);
    copy(builder, groupLane.index, /*isInput=*/true);
    builder.barrier();
    auto runVector = [&](Value first, ValueRange) {
      Place place = locate(builder, last, builder.add(first, groupLane.index));
      builder.when(place.isInside, [&] {
        NestBuilder(builder, launcher.context, tiled)
            .runInOrder(place.inTile, lanes);
      });
      return Values();
    };
    builder.loop(builder.i64(0), builder.i64(points / lanes.count),
                 builder.i64(block.size), {}, runVector);
    // Without staged outputs, this keeps the block's next tile from overwriting
    // the inputs too early.
    builder.barrier();
    copy(builder, groupLane.index, /*isInput=*/false);
  };
  builder.forEachThreadGroup(block, countIterations(tiles), 1, runTile);
}

bool TiledNest::launch() {
  if (!chooseTile())
    return false;
  HostBuilder &host = launcher.host;
  across.variants =
      KernelVariants::choose(host, nest, nest.parallel[across.loop],
                             /*numOps=*/1);
  last.variants = KernelVariants::choose(host, nest, nest.parallel.back(),
                                         nest.body->getOperations().size());
  KernelVariants both = last.variants.isFast ? last.variants : across.variants;
  if (last.variants.isFast && across.variants.isFast) {
    both.isFast = host.both(both.isFast, across.variants.isFast);
    both.fast.lanes = std::max(both.fast.lanes, across.variants.fast.lanes);
  }
  launcher.work.details.push_back({"Tile", {across.length * last.length}});
  launcher.launch(both, [&](DeviceBuilder &builder) { emit(builder); });
  return true;
}

bool dtensor::launchTranspose(Launcher &launcher, const LoopNest &nest) {
  if (!nest.carried.empty() || nest.parallel.size() < 2 ||
      guess(nest.parallel.back().extent) < minExtent ||
      guess(countIterations(nest.parallel)) < minPoints)
    return false;
  size_t best = 0, most = 0;
  for (auto [index, loop] :
       llvm::enumerate(ArrayRef(nest.parallel).drop_back())) {
    size_t count = findStaged(nest, loop).size();
    if (guess(loop.extent) >= minExtent && count > most)
      std::tie(best, most) = std::pair(index, count);
  }
  return most > 0 && TiledNest(launcher, nest, best).launch();
}
