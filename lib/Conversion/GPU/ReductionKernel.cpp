//===- ReductionKernel.cpp - A thread group for each result ---------------===//
//
// When reducing along rows, the threads of a group are adjacent. When reducing
// along columns, the groups are interleaved. In both cases a warp reads
// adjacent elements.
//
// If there are too few results to keep a device busy, several groups share each
// one. They leave partial results in cuBLASLt's workspace, and a second kernel
// combines those. The order of the terms depends only on the sizes.
//
//===----------------------------------------------------------------------===//

#include "Codegen/LongSums.h"
#include "GPU/Kernels.h"
#include "dtensor/Support/ElementBytes.h"

using namespace mlir;
using namespace mlir::dtensor;

/// A reduction in which each thread has `longSteps` steps pays for a second
/// launch. It is split until there are `wantedBlocks` blocks, or until a thread
/// would have fewer than `minSteps` steps.
static constexpr int64_t longSteps = 32, wantedBlocks = 1024, minSteps = 4;
/// A reduction stays in a launch that it shares with others, and so is not
/// split, up to this many steps for each thread.
static constexpr int64_t maxSharedSteps = 4 * longSteps;
static constexpr int64_t partBytes = 8;

namespace {

class GroupReduction {
public:
  GroupReduction(Launcher &launcher, const LoopNest &nest, bool isAlongRows);
  void launch();

private:
  Size chooseParts();
  void reduceTerms(DeviceBuilder &builder);
  void reduceParts(DeviceBuilder &builder);
  /// Reduces one thread's share of the terms. Returns a state for each of the
  /// thread's results, concatenated.
  Values accumulate(DeviceBuilder &builder, NestBuilder &steps,
                    const Position &position, Value first);
  /// Combines `partial` across each group, and calls `use` with the total in
  /// the first thread of each active group.
  void deliver(DeviceBuilder &builder, NestBuilder &steps,
               const GroupLane &groupLane, const Values &partial,
               function_ref<void(ValueRange total)> use);
  Value getPartAddress(CodeBuilder &builder, size_t accumulator, Value part,
                       Value result);

  Launcher &launcher;
  HostBuilder &host;
  const LoopNest &nest;
  bool isAlongRows;
  Size results;
  size_t numAccumulators;
  KernelVariants variants;
  /// How many terms and how many results a thread of the fast variant takes at
  /// once. At least one of the two is 1.
  int64_t termWidth, resultWidth;
  ThreadGroups groups;
  /// How many groups share a result.
  Size parts;
  Value scratch;
};

} // namespace

GroupReduction::GroupReduction(Launcher &launcher, const LoopNest &nest,
                               bool isAlongRows)
    : launcher(launcher), host(launcher.host), nest(nest),
      isAlongRows(isAlongRows), results(countIterations(nest.parallel)),
      numAccumulators(llvm::count_if(nest.getOutputs(),
                                     std::mem_fn(&Access::isAccumulator))),
      variants(KernelVariants::choose(
          host, nest, isAlongRows ? nest.carried.back() : nest.parallel.back(),
          nest.body->getOperations().size())),
      termWidth(isAlongRows ? variants.fast.lanes : 1),
      resultWidth(isAlongRows ? 1 : variants.fast.lanes) {
  int64_t steps = guess(countIterations(nest.carried)) / termWidth;
  groups = isAlongRows ? ThreadGroups::forRows(guess(results), steps / 2,
                                               variants.general.maxThreads)
                       : ThreadGroups::forColumns(guess(results) / resultWidth,
                                                  steps / 4,
                                                  variants.general.maxThreads);
  bool isShort = steps / groups.size <= maxSharedSteps;
  parts = isShort && !launcher.allowsSecondLaunch() ? 1 : chooseParts();
  scratch = host.getScratch();
}

Size GroupReduction::chooseParts() {
  Value one = host.i64(1), count = host.max(host.i64(results), one);
  Value tiles = host.ceilDiv(count, host.i64(groups.perBlock * resultWidth));
  int64_t bytes = partBytes * std::max<int64_t>(numAccumulators, 1);
  Value steps = host.div(host.i64(countIterations(nest.carried)),
                         host.i64(termWidth * groups.size));
  Value limits[] = {
      host.div(host.i64(wantedBlocks), tiles),
      host.select(host.less(steps, host.i64(longSteps)), one,
                  host.div(steps, host.i64(minSteps))),
      host.div(host.i64(DTENSOR_MIN_BLAS_WORKSPACE / bytes), count)};
  return countParts(host, limits);
}

Value GroupReduction::getPartAddress(CodeBuilder &builder, size_t accumulator,
                                     Value part, Value result) {
  Value row =
      builder.add(builder.i64(parts * static_cast<int64_t>(accumulator)), part);
  return builder.address(
      scratch, builder.getIntegerType(8 * partBytes),
      builder.add(builder.mul(row, builder.i64(results)), result));
}

Values GroupReduction::accumulate(DeviceBuilder &builder, NestBuilder &steps,
                                  const Position &position, Value first) {
  Lanes across;
  if (!isAlongRows)
    across = {&nest.parallel.back(), builder.getLanes(), nullptr};
  auto getLane = [&](ValueRange state, int64_t lane) {
    return llvm::map_to_vector<4>(
        state, [&](Value value) { return builder.extract(value, lane); });
  };
  auto addTerms = [&](const Position &inner, const Lanes &along,
                      ValueRange state) {
    if (along.count == 1)
      return steps.step(inner, across, state);
    // Combine lane by lane, in the general variant's order, so that both
    // variants give the same bits.
    Values terms = steps.step(inner, along, steps.getIdentities(along.count));
    Values next(state);
    for (int64_t lane : llvm::seq(along.count))
      next = steps.combine(next, getLane(terms, lane), 1);
    return next;
  };
  LongSums sums(builder, getCombiners(nest), countIterations(nest.carried),
                parts.getConstant().value_or(1) * groups.size, termWidth);
  auto step = [&](const Position &inner, const Lanes &along, ValueRange state) {
    return sums.step(
        state,
        [&](ValueRange current) { return addTerms(inner, along, current); },
        along.count);
  };
  Values state =
      sums.run(steps.getIdentities(across.count), [&](ValueRange initial) {
        return builder.emitChunkLoop(nest.carried, termWidth, position, first,
                                     builder.i64(parts * groups.size), initial,
                                     step);
      });
  Values states;
  for (int64_t lane : llvm::seq(across.count))
    states.append(getLane(state, lane));
  return states;
}

void GroupReduction::deliver(DeviceBuilder &builder, NestBuilder &steps,
                             const GroupLane &groupLane, const Values &partial,
                             function_ref<void(ValueRange)> use) {
  Values total =
      builder.combineLanes(partial, [&](size_t index, Value a, Value b) {
        return applyCombiner(builder, launcher.context,
                             steps.getCombiner(index % numAccumulators), a, b);
      });
  Value isFirst = builder.equal(groupLane.index, builder.i64(0));
  builder.when(builder.both(groupLane.isActive, isFirst), [&] { use(total); });
}

void GroupReduction::reduceTerms(DeviceBuilder &builder) {
  NestBuilder steps(builder, launcher.context, nest);
  int64_t width = isAlongRows ? 1 : builder.getLanes();
  SmallVector<Loop> items = builder.makeChunks(nest.parallel, width);
  auto runGroup = [&](const GroupLane &groupLane) {
    Position position =
        builder.locate(items, steps.getOrigin(), groupLane.item);
    Values identities;
    for ([[maybe_unused]] int64_t lane : llvm::seq(width))
      identities.append(steps.getIdentities(1));
    Values partial = builder.when(groupLane.isActive, identities, [&] {
      Value first = builder.mul(groupLane.part, builder.i64(groups.size));
      return accumulate(builder, steps, position,
                        builder.add(first, groupLane.index));
    });

    deliver(builder, steps, groupLane, partial, [&](ValueRange total) {
      Value isWhole = builder.equal(builder.i64(parts), builder.i64(1));
      for (int64_t lane : llvm::seq(width)) {
        ValueRange state = total.slice(lane * numAccumulators, numAccumulators);
        builder.when(isWhole, [&] {
          steps.finish(lane == 0
                           ? position
                           : advance(builder, position, nest.parallel.back(),
                                     builder.i64(lane)),
                       state);
        });
        builder.when(builder.negate(isWhole), [&] {
          Value result =
              builder.add(builder.mul(groupLane.item, builder.i64(width)),
                          builder.i64(lane));
          for (auto [index, value] : llvm::enumerate(state))
            builder.store(
                value, getPartAddress(builder, index, groupLane.part, result),
                value.getType());
        });
      }
    });
  };
  builder.forEachThreadGroup(groups, countIterations(items), parts, runGroup);
}

void GroupReduction::reduceParts(DeviceBuilder &builder) {
  NestBuilder steps(builder, launcher.context, nest);
  ThreadGroups last =
      ThreadGroups::forColumns(guess(results), guess(parts) / 4);
  builder.forEachThreadGroup(last, results, 1, [&](const GroupLane &groupLane) {
    Value end =
        builder.select(groupLane.isActive, builder.i64(parts), builder.i64(0));
    Values partial = builder.loop(
        groupLane.index, end, builder.i64(last.size), steps.getIdentities(1),
        [&](Value part, ValueRange state) {
          Values terms;
          for (auto [index, type] : llvm::enumerate(state.getTypes()))
            terms.push_back(builder.load(
                getPartAddress(builder, index, part, groupLane.item), type));
          return steps.combine(state, terms, 1);
        });
    deliver(builder, steps, groupLane, partial, [&](ValueRange total) {
      steps.finish(
          builder.locate(nest.parallel, steps.getOrigin(), groupLane.item),
          total);
    });
  });
}

void GroupReduction::launch() {
  if (parts != 1 && !launcher.allowsSecondLaunch())
    return launcher.inOrder([&] { launch(); });
  launcher.launch(variants,
                  [&](DeviceBuilder &builder) { reduceTerms(builder); });
  if (parts == 1)
    return;
  Launch &work = launcher.work;
  Size terms = results * parts;
  work = {"kernel",
          work.name + "_combine",
          work.element,
          {(terms * getElementBytes(work.element)),
           results * getElementBytes(work.element)},
          {terms}};
  host.onlyIf(host.less(host.i64(1), host.i64(parts)), [&] {
    launcher.launch(KernelVariants::withoutVectors(results),
                    [&](DeviceBuilder &builder) { reduceParts(builder); });
  });
}

void dtensor::launchReduction(Launcher &launcher, const LoopNest &nest,
                              bool isAlongRows) {
  GroupReduction(launcher, nest, isAlongRows).launch();
}
