//===- DeviceBuilder.cpp - The code of one GPU thread ---------------------===//

#include "GPU/DeviceBuilder.h"

#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Warps exchange values through slots of shared memory, in rounds of at most
/// `maxExchangeBytes`. A block may declare 48 KiB in all.
static constexpr int64_t slotBytes = 8, maxExchangeBytes = 16384;

int64_t dtensor::guess(const Size &size) {
  return size.getConstant().value_or(
      static_cast<int64_t>(std::clamp(size.estimate(), 0x1p10, 0x1p40)));
}

int64_t dtensor::fitPowerOfTwo(int64_t count, int64_t low, int64_t high) {
  return static_cast<int64_t>(llvm::PowerOf2Ceil(std::clamp(count, low, high)));
}

Size dtensor::countParts(CodeBuilder &host, ArrayRef<Value> limits,
                         int64_t least) {
  Value parts = limits.front();
  for (Value limit : limits) {
    if (Size(limit).getConstant().value_or(least) < least)
      return 1;
    parts = host.min(parts, limit);
  }
  return Size(
      host.select(host.less(parts, host.i64(least)), host.i64(1), parts));
}

ThreadGroups ThreadGroups::forColumns(int64_t columns, int64_t steps,
                                      int64_t maxThreads) {
  int64_t perBlock = fitPowerOfTwo(columns, 1, warpSize);
  return {fitPowerOfTwo(steps, warpSize / perBlock, maxThreads / perBlock),
          perBlock, /*areInterleaved=*/true};
}

ThreadGroups ThreadGroups::forRows(int64_t rows, int64_t steps,
                                   int64_t maxThreads) {
  int64_t size = fitPowerOfTwo(steps, 1, maxThreads);
  if (size > warpSize)
    return {size, 1};
  return {size, fitPowerOfTwo(rows, warpSize / size, maxThreads / size)};
}

DeviceBuilder::DeviceBuilder(
    const CodeBuilder &kernel, CodeBuilder &host, KernelVariant variant,
    function_ref<LLVM::GlobalOp(int64_t bytes)> getSharedMemory,
    std::optional<GridShare> share)
    : CodeBuilder(kernel), host(host), variant(variant),
      getSharedMemory(getSharedMemory), share(share) {}

void DeviceBuilder::beginKernel() {
  NVVM::GriddepcontrolOp::create(*this,
                                 NVVM::GridDepActionKind::launch_dependents);
  waitForInputs();
}

void DeviceBuilder::waitForInputs() {
  if (wait)
    wait->erase();
  wait = NVVM::GriddepcontrolOp::create(*this, NVVM::GridDepActionKind::wait);
}

//===----------------------------------------------------------------------===//
// Elements
//===----------------------------------------------------------------------===//

Value DeviceBuilder::roundTo(Value value, Type element) {
  if (!element.isBF16())
    return CodeBuilder::roundTo(value, element);
  // On a GPU, rounding to bf16 is one instruction.
  Value rounded =
      arith::TruncFOp::create(*this, withLanesOf(value, element), value);
  return fromStorage(arith::BitcastOp::create(
                         *this, withLanesOf(value, getI16Type()), rounded),
                     element);
}

Value DeviceBuilder::extract(Value value, int64_t lane) {
  if (!isa<VectorType>(value.getType()))
    return value;
  return createOrFold<vector::ExtractOp>(value, lane);
}

Value DeviceBuilder::pack(ValueRange scalars) {
  return vector::FromElementsOp::create(
      *this, VectorType::get(std::ssize(scalars), scalars[0].getType()),
      scalars);
}

/// The `count` members of the LLVM struct `aggregate`.
static Values unpack(CodeBuilder &builder, Value aggregate, int64_t count) {
  return llvm::map_to_vector<4>(llvm::seq(count), [&](int64_t index) -> Value {
    return LLVM::ExtractValueOp::create(builder, aggregate, index);
  });
}

Value DeviceBuilder::loadConstantOnce(Value address) {
  constexpr int64_t count = 4;
  auto type = LLVM::LLVMStructType::getLiteral(
      getContext(), SmallVector<Type>(count, getI32Type()));
  Value global = LLVM::AddrSpaceCastOp::create(
      *this,
      LLVM::LLVMPointerType::get(
          getContext(), static_cast<unsigned>(NVVM::NVVMMemorySpace::Global)),
      address);
  // LLVM has no other way to give these hints. The side effect keeps the load
  // ahead of the wait for the kernel's inputs. With `.nc`, ptxas would move it
  // past that wait unless a branch lay in between.
  auto load = LLVM::InlineAsmOp::create(
      *this, type, global,
      "ld.global.L1::no_allocate.L2::256B.v4.u32 {$0,$1,$2,$3}, [$4];",
      "=r,=r,=r,=r,l", /*has_side_effects=*/true, /*is_align_stack=*/false,
      LLVM::TailCallKind::None, LLVM::AsmDialectAttr(), ArrayAttr());
  return pack(unpack(*this, load.getRes(), count));
}

Values DeviceBuilder::multiplyOnTensorCores(Type element, ValueRange a,
                                            ValueRange b, ValueRange c) {
  using namespace NVVM;
  // NVVM takes a pair of bf16 as an i32, but a pair of f16 as a vector.
  auto retype = [&](ValueRange words) {
    return llvm::map_to_vector(words, [&](Value word) -> Value {
      if (element.isBF16())
        return word;
      return LLVM::BitcastOp::create(*this, VectorType::get(2, element), word);
    });
  };
  MMATypes type = element.isBF16() ? MMATypes::bf16 : MMATypes::f16;
  SmallVector<Value> left = retype(a), right = retype(b);
  Value sums = MmaOp::create(*this,
                             LLVM::LLVMStructType::getLiteral(
                                 getContext(), llvm::to_vector(c.getTypes())),
                             left, right, c, {16, 8, 16}, std::nullopt,
                             std::nullopt, std::array{type, type},
                             std::array{MMALayout::row, MMALayout::col});
  return unpack(*this, sums, std::ssize(c));
}

static uint32_t getAlignment(Type element, int64_t lanes) {
  return static_cast<uint32_t>(
      std::min(lanes * getElementBytes(element), vectorBytes));
}

/// The address for `lane`, given a vector of addresses or that of the first
/// lane.
static Value getLaneAddress(DeviceBuilder &builder, Value address, Type element,
                            int64_t lane) {
  if (!isa<VectorType>(address.getType()))
    return builder.address(address, element, builder.i64(lane));
  // Rebuild the address from its base, because LLVM would lose track of the
  // address space in a vector of pointers.
  auto vector = address.getDefiningOp<LLVM::GEPOp>();
  return builder.address(vector.getBase(), element,
                         builder.extract(vector.getDynamicIndices()[0], lane));
}

Value DeviceBuilder::loadLanes(Value address, Type element, int64_t lanes,
                               Value mask) {
  Values elements;
  for (int64_t lane : llvm::seq(lanes))
    elements.push_back(load(getLaneAddress(*this, address, element, lane),
                            element, 1, mask ? extract(mask, lane) : nullptr));
  return pack(elements);
}

Value DeviceBuilder::load(Value address, Type element, int64_t lanes,
                          Value mask) {
  if (lanes == 1)
    return CodeBuilder::load(address, element, 1, mask);
  if (isa<VectorType>(address.getType()))
    return loadLanes(address, element, lanes, mask);
  uint32_t alignment = getAlignment(element, lanes);
  if (!mask)
    return fromStorage(
        LLVM::LoadOp::create(*this,
                             VectorType::get(lanes, getStorageType(element)),
                             address, alignment),
        element);

  // This address was computed from data, so the host has not checked its
  // alignment. Check it here.
  Value bits = LLVM::PtrToIntOp::create(*this, getI64Type(), address);
  Value isWhole =
      both(equal(both(bits, i64(alignment - 1)), i64(0)),
           vector::ReductionOp::create(*this, vector::CombiningKind::AND,
                                       broadcast(mask, lanes)));
  Values whole =
      when(isWhole, zero(VectorType::get(lanes, getRegisterType(element))),
           [&] { return Values{load(address, element, lanes)}; });
  return when(negate(isWhole), whole, [&] {
    return Values{loadLanes(address, element, lanes, mask)};
  })[0];
}

void DeviceBuilder::store(Value value, Value address, Type element,
                          Value mask) {
  auto vector = dyn_cast<VectorType>(value.getType());
  int64_t lanes = vector ? vector.getNumElements() : 1;
  if (!mask && !isa<VectorType>(address.getType())) {
    LLVM::StoreOp::create(*this, toStorage(value, element), address,
                          getAlignment(element, lanes));
    return;
  }
  for (int64_t lane : llvm::seq(lanes))
    when(mask ? extract(mask, lane) : integer(getI1Type(), 1), [&] {
      store(extract(value, lane), getLaneAddress(*this, address, element, lane),
            element);
    });
}

//===----------------------------------------------------------------------===//
// Distributing work
//===----------------------------------------------------------------------===//

Value DeviceBuilder::narrow(Value index) {
  return variant.has32BitIndices
             ? createOrFold<arith::TruncIOp>(getI32Type(), index)
             : index;
}

Value DeviceBuilder::widen(Value index) {
  return index.getType().isInteger(64)
             ? index
             : createOrFold<arith::ExtUIOp>(getI64Type(), index);
}

std::pair<Value, Value> DeviceBuilder::divide(Value a, Value b) {
  a = narrow(a);
  b = narrow(b);
  return {widen(div(a, b)), widen(rem(a, b))};
}

Values DeviceBuilder::stride(Value first, Value end, Value step,
                             ValueRange state,
                             function_ref<Values(Value, ValueRange)> body) {
  first = narrow(first);
  end = narrow(end);
  return loop(first, end, narrow(step), state,
              [&](Value index, ValueRange current) {
                return body(widen(index), current);
              });
}

Value dtensor::getBlockIndex(CodeBuilder &builder, Value first) {
  Value index = NVVM::BlockIdXOp::create(builder, builder.getI32Type());
  return builder.sub(
      arith::ExtUIOp::create(builder, builder.getI64Type(), index), first);
}

Value DeviceBuilder::getThread() {
  return widen(NVVM::ThreadIdXOp::create(*this, getI32Type()));
}

void DeviceBuilder::forEachThread(const Size &count,
                                  function_ref<void(Value)> body) {
  forEachThreadGroup(
      {1, fitPowerOfTwo(guess(count), warpSize, variant.maxThreads)}, count, 1,
      [&](const GroupLane &groupLane) {
        when(groupLane.isActive, [&] { body(groupLane.item); });
      });
}

void DeviceBuilder::forEachThreadGroup(
    const ThreadGroups &division, const Size &items, const Size &parts,
    function_ref<void(const GroupLane &)> body) {
  groups = division;
  int64_t numGroups = getThreads() / groups.size;
  Value count = host.i64(items), perBlock = host.i64(numGroups);
  Value tiles = host.ceilDiv(count, perBlock);
  blocks = host.mul(tiles, host.i64(parts));
  bool isEven = isZeroInteger(host.rem(count, perBlock));

  Value group = i64(0), indexInGroup = getThread();
  if (getThreads() > groups.getSpan())
    std::tie(group, indexInGroup) = divide(indexInGroup, i64(groups.getSpan()));
  if (groups.areInterleaved) {
    Value first = mul(group, i64(groups.perBlock));
    std::tie(indexInGroup, group) = divide(indexInGroup, i64(groups.perBlock));
    group = add(group, first);
  }
  auto runBlock = [&](Value block, ValueRange) {
    auto [part, tile] =
        parts == 1 ? std::pair(i64(0), block) : divide(block, tiles);
    Value item = add(mul(tile, perBlock), group);
    body(
        {item, part, indexInGroup,
         isEven ? integer(getI1Type(), 1) : less(narrow(item), narrow(count))});
    return Values();
  };
  Value block = getBlockIndex(*this, share ? share->firstBlock : i64(0));
  if (getConstantIntValue(blocks).value_or(maxBlocks + 1) <= maxBlocks)
    runBlock(block, {});
  else // A grid that is smaller than `blocks` has the largest size.
    stride(block, blocks, i64(maxBlocks), {}, runBlock);
}

Position DeviceBuilder::locate(ArrayRef<Loop> loops, Position position,
                               Value flat) {
  for (const Loop &loop : llvm::reverse(loops)) {
    Value index = flat;
    if (&loop != loops.begin())
      std::tie(flat, index) = divide(flat, i64(loop.extent));
    position = advance(*this, position, loop, index);
  }
  return position;
}

SmallVector<Loop> DeviceBuilder::makeChunks(ArrayRef<Loop> loops,
                                            int64_t width) {
  SmallVector<Loop> chunks(loops);
  if (width == 1)
    return chunks;
  Loop &last = chunks.back();
  last.extent = Size(host.ceilDiv(host.i64(last.extent), host.i64(width)));
  for (Size &stride : last.strides)
    stride = stride * width;
  return chunks;
}

Values DeviceBuilder::emitChunkLoop(ArrayRef<Loop> loops, int64_t width,
                                    const Position &start, Value first,
                                    Value step, ValueRange state, Step body,
                                    Value end) {
  SmallVector<Loop> chunks = makeChunks(loops, width);
  const Loop &last = loops.back();
  auto runChunk = [&](Value flat, ValueRange current) {
    Position position = locate(chunks, start, flat);
    if (width == 1)
      return body(position, {}, current);
    if (width == variant.lanes)
      return body(position, {&last, width, nullptr}, current);
    if (chunks.size() > 1)
      flat = divide(flat, i64(chunks.back().extent)).second;
    Value left = sub(i64(last.extent), mul(flat, i64(width)));
    return loop(i64(0), min(left, i64(width)), i64(1), current,
                [&](Value lane, ValueRange inner) {
                  return body(advance(*this, position, last, lane), {}, inner);
                });
  };
  return stride(first, end ? end : i64(countIterations(chunks)), step, state,
                runChunk);
}

//===----------------------------------------------------------------------===//
// Communication between threads
//===----------------------------------------------------------------------===//

Value DeviceBuilder::getShared(int64_t bytes) {
  hasOwnSharedMemory = true;
  return LLVM::AddressOfOp::create(*this, getSharedMemory(bytes));
}

void DeviceBuilder::barrier() { NVVM::Barrier0Op::create(*this); }

Value DeviceBuilder::shuffle(Value value, int64_t distance) {
  return shuffle(value, i64(distance));
}

Value DeviceBuilder::shuffle(Value value, Value mask) {
  using namespace arith;
  Type type = value.getType();
  unsigned width = type.getIntOrFloatBitWidth();
  if (!type.isInteger())
    return BitcastOp::create(
        *this, type,
        shuffle(BitcastOp::create(*this, getIntegerType(width), value), mask));
  if (width < 32)
    return TruncIOp::create(
        *this, type,
        shuffle(ExtUIOp::create(*this, getI32Type(), value), mask));
  if (width == 32)
    return NVVM::ShflOp::create(*this, type, /*thread_mask=*/i32(-1), value,
                                createOrFold<TruncIOp>(type, mask),
                                i32(warpSize - 1), NVVM::ShflKind::bfly,
                                UnitAttr());
  Value whole = zero(type);
  for (int64_t bit = 0; bit < width; bit += 32) {
    Value shift = integer(type, bit);
    Value part = TruncIOp::create(*this, getI32Type(),
                                  createOrFold<ShRUIOp>(value, shift));
    whole = either(
        shiftLeft(ExtUIOp::create(*this, type, shuffle(part, mask)), shift),
        whole);
  }
  return whole;
}

SmallVector<Values> DeviceBuilder::exchangeWarps(ValueRange values) {
  int64_t threads = getThreads();
  int64_t perRound =
      std::min(std::ssize(values), maxExchangeBytes / (threads * slotBytes));
  Value shared = LLVM::AddressOfOp::create(
      *this, getSharedMemory(perRound * threads * slotBytes));
  // `lane` is this lane's thread in the first warp of the group.
  int64_t span = groups.getSpan();
  Value thread = getThread(),
        lane = both(thread, i64(threads - span + warpSize - 1));
  SmallVector<Values> received;
  for (; !values.empty();
       values = values.drop_front(std::min(perRound, std::ssize(values)))) {
    ValueRange round = values.take_front(perRound);
    auto slot = [&](size_t index, Value owner) {
      Value row = address(shared, getI64Type(), i64(index * threads));
      return address(row, round[index].getType(), owner);
    };
    for (auto [index, value] : llvm::enumerate(round))
      store(value, slot(index, thread), value.getType());
    barrier();
    for (auto [index, type] : llvm::enumerate(round.getTypes())) {
      Values &fromWarps = received.emplace_back();
      for (int64_t first = 0; first < span; first += warpSize)
        fromWarps.push_back(load(slot(index, add(lane, i64(first))), type));
    }
    // Wait until all threads have read the slots, which will be written again.
    barrier();
  }
  return received;
}

Values DeviceBuilder::combineLanes(Values values, Combiner combine) {
  int64_t spacing = groups.areInterleaved ? groups.perBlock : 1;
  int64_t span = groups.getSpan();
  for (int64_t distance = std::min(span, warpSize) / 2; distance >= spacing;
       distance /= 2)
    for (auto [index, value] : llvm::enumerate(values))
      value = combine(index, value, shuffle(value, distance));
  if (span <= warpSize || values.empty())
    return values;
  for (auto [index, fromWarps] : llvm::enumerate(exchangeWarps(values))) {
    values[index] = fromWarps.front();
    for (Value next : llvm::drop_begin(fromWarps))
      values[index] = combine(index, values[index], next);
  }
  return values;
}

std::pair<Value, Value>
DeviceBuilder::scanThreadGroup(Value value, Value identity,
                               function_ref<Value(Value, Value)> combine) {
  int64_t spacing = groups.areInterleaved ? groups.perBlock : 1;
  int64_t span = groups.getSpan();
  Value thread = both(getThread(), i64(span - 1)), inWarp = identity;
  for (int64_t distance = spacing; distance < std::min(span, warpSize);
       distance *= 2) {
    Value other = shuffle(value, distance);
    Value isLower = equal(both(thread, i64(distance)), i64(0));
    inWarp = select(isLower, inWarp, combine(other, inWarp));
    value = combine(value, other);
  }
  if (span <= warpSize)
    return {inWarp, value};

  Values totals = exchangeWarps(value).front();
  Value before = identity, total = identity;
  for (auto [warp, next] : llvm::enumerate(totals)) {
    before = select(less(thread, i64(warp * warpSize)), before, total);
    total = combine(total, next);
  }
  return {combine(before, inWarp), total};
}
