//===- Protocol.cpp - The device code of an exchange ----------------------===//

#include "GPU/Peers/Protocol.h"

#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <cstddef>

using namespace mlir;
using namespace mlir::dtensor;

/// How often a thread polls before it asks the host whether to go on, which is
/// slow.
static constexpr int64_t pollsPerQuestion = 1024;

/// Builds a loop that repeats `body` until the condition that it returns first
/// is false. The other values are the next state, and in the end the result.
static Values repeat(CodeBuilder &builder, ValueRange state,
                     function_ref<Values(ValueRange)> body) {
  auto op = scf::WhileOp::create(
      builder, state.getTypes(), state,
      [](OpBuilder &, Location, ValueRange) {},
      [](OpBuilder &after, Location loc, ValueRange next) {
        scf::YieldOp::create(after, loc, next);
      });
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(op.getBeforeBody());
  Values next = body(op.getBeforeArguments());
  scf::ConditionOp::create(builder, next.front(),
                           ValueRange(next).drop_front());
  return op.getResults();
}

static Value getField(CodeBuilder &builder, const PeerGroup &group,
                      size_t offset) {
  return builder.address(group.peers, builder.getI8Type(),
                         builder.i64(static_cast<int64_t>(offset)));
}

/// The high half of a word or of `DTensorPeers::tickets`, as an i64.
static Value getRoundOf(CodeBuilder &builder, Value word) {
  return arith::ShRUIOp::create(builder, word, builder.i64(32));
}

static Value combine(CodeBuilder &builder, Reduction reduction, Value a,
                     Value b) {
  using Kind = arith::AtomicRMWKind;
  Type type = a.getType();
  auto apply = [&](Kind onFloats, Kind onIntegers, Kind onBooleans) {
    Kind kind = type.isInteger(1) ? onBooleans : onIntegers;
    return arith::getReductionOp(type.isInteger() ? kind : onFloats, builder,
                                 builder.getLoc(), a, b);
  };
  switch (reduction) {
  case Reduction::Sum:
  case Reduction::Avg:
    return apply(Kind::addf, Kind::addi, Kind::ori);
  case Reduction::Product:
    return apply(Kind::mulf, Kind::muli, Kind::andi);
  case Reduction::Max:
    return apply(Kind::maximumf, Kind::maxs, Kind::ori);
  case Reduction::Min:
    return apply(Kind::minimumf, Kind::mins, Kind::andi);
  }
  llvm_unreachable("unknown reduction");
}

namespace {

/// Moves a message's data, as two i32 for each line, to and from its tensors.
class Tensors {
public:
  Tensors(DeviceBuilder &builder, const Message &message)
      : builder(builder), message(message),
        bits(builder.getIntegerType(8 * getElementBytes(message.element))),
        lanes(lineBytes / getElementBytes(message.element)) {}

  /// The data for `line` in the input's block number `block`.
  Value read(Value block, Value line);
  /// Writes the output for `line`, given each rank's data.
  void write(Value line, ValueRange fromRanks);

private:
  /// The address of an element, and whether the block has it, which is null if
  /// it always does.
  std::pair<Value, Value> locate(Value tensor, Value block, Value line,
                                 int64_t lane);
  Value reduce(Reduction reduction, ValueRange terms);

  DeviceBuilder &builder;
  const Message &message;
  /// Elements are moved as integers, so that every bit stays as it is.
  Type bits;
  int64_t lanes;
};

/// The inboxes, as a thread sees them in one round.
class Inboxes {
public:
  /// `round` is an i64.
  Inboxes(DeviceBuilder &builder, const PeerGroup &group, Value round)
      : builder(builder), group(group), round(round),
        rank(
            builder.load(getField(builder, group, offsetof(DTensorPeers, rank)),
                         builder.getI64Type())) {}

  /// This rank's slot in the inbox of `receiver`.
  Value getSlotAt(Value receiver) { return getSlot(receiver, rank); }
  /// The slot of each rank in this rank's inbox.
  Values getOwnSlots();
  void send(Value slot, Value line, Value data);
  /// Returns the data of `line` in each of `slots`, once it has all come. If
  /// the wait ends early, the data is unspecified.
  Values receive(ValueRange slots, Value line, Value site);

private:
  Value getSlot(Value receiver, Value sender);
  Type getLineType() { return VectorType::get(2, builder.getI64Type()); }
  /// Tells the host what this thread waits for, and returns whether to go on.
  Value askHost(Value site, Value sender);

  DeviceBuilder &builder;
  const PeerGroup &group;
  Value round, rank;
};

} // namespace

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

std::pair<Value, Value> Tensors::locate(Value tensor, Value block, Value line,
                                        int64_t lane) {
  Value count = builder.i64(message.elements);
  Value index =
      builder.add(builder.mul(line, builder.i64(lanes)), builder.i64(lane));
  bool isThere =
      lane == 0 || message.elements.getConstant().value_or(1) % lanes == 0;
  return {builder.address(tensor, bits,
                          builder.add(builder.mul(block, count), index)),
          isThere ? nullptr : builder.less(index, count)};
}

Value Tensors::read(Value block, Value line) {
  Values elements;
  for (int64_t lane : llvm::seq(lanes)) {
    auto [address, mask] = locate(message.input, block, line, lane);
    elements.push_back(builder.load(address, bits, 1, mask));
  }
  return LLVM::BitcastOp::create(builder,
                                 VectorType::get(2, builder.getI32Type()),
                                 builder.pack(elements));
}

Value Tensors::reduce(Reduction reduction, ValueRange terms) {
  Type element = message.element;
  auto retype = [&](Value value, Type type) {
    return builder.createOrFold<arith::BitcastOp>(type, value);
  };
  Value total;
  for (Value term : terms) {
    term = builder.fromStorage(
        retype(term, CodeBuilder::getStorageType(element)), element);
    total = total ? combine(builder, reduction, total, term) : term;
  }
  if (reduction == Reduction::Avg)
    total = arith::DivFOp::create(
        builder, total,
        builder.real(total.getType(), static_cast<double>(terms.size())));
  return retype(builder.toStorage(builder.roundTo(total, element), element),
                bits);
}

void Tensors::write(Value line, ValueRange fromRanks) {
  auto vectors = llvm::map_to_vector(fromRanks, [&](Value data) -> Value {
    return LLVM::BitcastOp::create(builder, VectorType::get(lanes, bits), data);
  });
  for (int64_t lane : llvm::seq(lanes)) {
    Values blocks = llvm::map_to_vector<4>(
        vectors, [&](Value vector) { return builder.extract(vector, lane); });
    if (message.reduction)
      blocks = {reduce(*message.reduction, blocks)};
    for (auto [block, value] : llvm::enumerate(blocks)) {
      auto [address, mask] = locate(
          message.output, builder.i64(static_cast<int64_t>(block)), line, lane);
      builder.store(value, address, bits, mask);
    }
  }
}

//===----------------------------------------------------------------------===//
// Inboxes
//===----------------------------------------------------------------------===//

Value Inboxes::getSlot(Value receiver, Value sender) {
  Type global = LLVM::LLVMPointerType::get(
      builder.getContext(),
      static_cast<unsigned>(NVVM::NVVMMemorySpace::Global));
  Value inbox = LLVM::LoadOp::create(
      builder, global,
      builder.address(getField(builder, group, offsetof(DTensorPeers, inboxes)),
                      builder.getI64Type(), receiver));
  Value set = builder.both(round, builder.i64(1));
  Value slot = builder.add(builder.mul(set, builder.i64(group.ranks)), sender);
  return builder.address(inbox, getLineType(),
                         builder.mul(slot, builder.i64(slotLines)));
}

Values Inboxes::getOwnSlots() {
  return llvm::map_to_vector<4>(llvm::seq(group.ranks), [&](int64_t sender) {
    return getSlot(rank, builder.i64(sender));
  });
}

// PTX defines a volatile access as a relaxed one with system scope, for each
// word of a vector by itself.
void Inboxes::send(Value slot, Value line, Value data) {
  Value number = arith::TruncIOp::create(builder, builder.getI32Type(), round);
  Value halves = builder.pack(
      {builder.extract(data, 0), number, builder.extract(data, 1), number});
  LLVM::StoreOp::create(builder,
                        LLVM::BitcastOp::create(builder, getLineType(), halves),
                        builder.address(slot, getLineType(), line), vectorBytes,
                        /*isVolatile=*/true);
}

Value Inboxes::askHost(Value site, Value sender) {
  auto getHostWord = [&](size_t field) {
    return LLVM::LoadOp::create(builder, builder.getPointerType(),
                                getField(builder, group, field));
  };
  Value code = builder.add(builder.mul(site, builder.i64(DTENSOR_MAX_PEERS)),
                           builder.add(sender, builder.i64(1)));
  LLVM::StoreOp::create(
      builder, builder.either(builder.shiftLeft(round, builder.i64(32)), code),
      getHostWord(offsetof(DTensorPeers, waiting)), alignof(int64_t),
      /*isVolatile=*/true);
  Value stop = LLVM::LoadOp::create(builder, builder.getI64Type(),
                                    getHostWord(offsetof(DTensorPeers, stop)),
                                    alignof(int64_t), /*isVolatile=*/true);
  return builder.equal(stop, builder.i64(0));
}

Values Inboxes::receive(ValueRange slots, Value line, Value site) {
  Type i32 = builder.getI32Type();
  Value number = arith::TruncIOp::create(builder, i32, round);
  Value none = builder.i32(-1);
  // The state is the count of polls, and then the data.
  Values start{builder.i32(0)};
  start.append(slots.size(), builder.zero(VectorType::get(2, i32)));
  Values end = repeat(builder, start, [&](ValueRange state) {
    Values data;
    Value missing = none;
    for (auto [sender, slot] : llvm::enumerate(slots)) {
      Value halves = LLVM::BitcastOp::create(
          builder, VectorType::get(4, i32),
          LLVM::LoadOp::create(builder, getLineType(),
                               builder.address(slot, getLineType(), line),
                               vectorBytes, /*isVolatile=*/true));
      auto half = [&](int64_t index) { return builder.extract(halves, index); };
      data.push_back(builder.pack({half(0), half(2)}));
      missing =
          builder.select(builder.both(builder.equal(half(1), number),
                                      builder.equal(half(3), number)),
                         missing, builder.i32(static_cast<int64_t>(sender)));
    }
    Value polls = builder.add(state[0], builder.i32(1));
    Value isWaiting = builder.less(none, missing);
    Value isDue = builder.equal(
        builder.rem(polls, builder.i32(pollsPerQuestion)), builder.i32(0));
    Value goesOn = builder.when(builder.both(isWaiting, isDue), isWaiting, [&] {
      return Values{askHost(site, arith::ExtUIOp::create(
                                      builder, builder.getI64Type(), missing))};
    })[0];
    data.insert(data.begin(), {goesOn, polls});
    return data;
  });
  return llvm::to_vector<4>(llvm::drop_begin(end));
}

void dtensor::emitSend(DeviceBuilder &builder, const PeerGroup &group,
                       const Message &message, Value line, Value receiver) {
  Value tickets =
      builder.load(getField(builder, group, offsetof(DTensorPeers, tickets)),
                   builder.getI64Type());
  Inboxes inboxes(builder, group, getRoundOf(builder, tickets));
  inboxes.send(inboxes.getSlotAt(receiver),
               builder.add(message.firstLine, line),
               Tensors(builder, message).read(builder.i64(0), line));
}

//===----------------------------------------------------------------------===//
// Rounds
//===----------------------------------------------------------------------===//

namespace {

/// Blocks take the chunks of a round in ascending order, by ticket. So the
/// blocks that are running can finish the round, whichever they are.
class RoundBuilder {
public:
  RoundBuilder(DeviceBuilder &builder, const PeerGroup &group,
               ArrayRef<Message> messages, Value lines, int64_t threads)
      : builder(builder), group(group), messages(messages), lines(lines),
        threads(threads), thread(builder.getThread()),
        isLeader(builder.equal(thread, builder.i64(0))) {}

  /// Each of `chunks` has `chunkLines` lines, but for the last.
  void build(Value grid, Value chunks, Value chunkLines);

private:
  Value getTickets() {
    return getField(builder, group, offsetof(DTensorPeers, tickets));
  }
  Value getFinished(Value round) {
    return builder.address(
        getField(builder, group, offsetof(DTensorPeers, finished)),
        builder.getI32Type(), builder.both(round, builder.i64(1)));
  }
  Value getTicketOf(Value word) {
    return builder.both(word, builder.i64(UINT32_MAX));
  }
  /// Adds 1 at `address`, and returns what was there.
  Value increment(Value address, Type type);
  /// Gives all threads of the block the value of `DTensorPeers::tickets` that
  /// its leader has drawn.
  Value takeTicket();
  /// Runs `body` on this thread's lines of `message` in the slot's lines from
  /// `begin` to `end`. It gets a line's index in the slot and in the message.
  void forEachLine(const Message &message, Value begin, Value end,
                   function_ref<void(Value, Value)> body);
  void sendChunk(Inboxes &inboxes, const Message &message, Value begin,
                 Value end);
  void refreshOneLine(Inboxes &inboxes, Value round);
  void runChunk(Value round, Value begin, Value end);
  void waitForChunks(Value round, Value chunks);

  DeviceBuilder &builder;
  const PeerGroup &group;
  ArrayRef<Message> messages;
  Value lines;
  int64_t threads;
  Value thread, isLeader;
};

} // namespace

Value RoundBuilder::increment(Value address, Type type) {
  return LLVM::AtomicRMWOp::create(builder, LLVM::AtomicBinOp::add, address,
                                   builder.integer(type, 1),
                                   LLVM::AtomicOrdering::monotonic, "device");
}

Value RoundBuilder::takeTicket() {
  Type i64 = builder.getI64Type();
  Value shared = builder.getShared(roundSharedBytes);
  builder.when(isLeader, [&] {
    builder.store(increment(getTickets(), i64), shared, i64);
  });
  builder.barrier();
  return builder.load(shared, i64);
}

void RoundBuilder::forEachLine(const Message &message, Value begin, Value end,
                               function_ref<void(Value, Value)> body) {
  builder.loop(builder.add(builder.max(begin, message.firstLine), thread),
               builder.min(end, builder.add(message.firstLine, message.lines)),
               builder.i64(threads), {}, [&](Value line, ValueRange) {
                 body(line, builder.sub(line, message.firstLine));
                 return Values();
               });
}

void RoundBuilder::sendChunk(Inboxes &inboxes, const Message &message,
                             Value begin, Value end) {
  auto slots = llvm::map_to_vector(llvm::seq(group.ranks), [&](int64_t rank) {
    return inboxes.getSlotAt(builder.i64(rank));
  });
  forEachLine(message, begin, end, [&](Value inSlot, Value line) {
    // All loads come before the first store, so that they overlap.
    Values data;
    for (int64_t rank : llvm::seq(group.ranks))
      data.push_back(
          rank == 0 || message.isScattered
              ? Tensors(builder, message).read(builder.i64(rank), line)
              : data.front());
    for (auto [slot, each] : llvm::zip_equal(slots, data))
      inboxes.send(slot, inSlot, each);
  });
}

/// A line that is rarely used would keep its round's number until that number
/// comes again. So each round also rewrites one line, taking them in turn.
void RoundBuilder::refreshOneLine(Inboxes &inboxes, Value round) {
  Value line =
      builder.rem(builder.div(round, builder.i64(2)), builder.i64(slotLines));
  builder.when(builder.both(builder.less(thread, builder.i64(group.ranks)),
                            builder.negate(builder.less(line, lines))),
               [&] {
                 inboxes.send(
                     inboxes.getSlotAt(thread), line,
                     builder.zero(VectorType::get(2, builder.getI32Type())));
               });
}

void RoundBuilder::runChunk(Value round, Value begin, Value end) {
  Inboxes inboxes(builder, group, round);
  for (const Message &message : messages)
    builder.when(builder.negate(message.isSent),
                 [&] { sendChunk(inboxes, message, begin, end); });
  builder.when(builder.equal(begin, builder.i64(0)),
               [&] { refreshOneLine(inboxes, round); });
  Values slots = inboxes.getOwnSlots();
  for (const Message &message : messages)
    forEachLine(message, begin, end, [&](Value inSlot, Value line) {
      Tensors(builder, message)
          .write(line, inboxes.receive(slots, inSlot, message.site));
    });
  builder.barrier();
  builder.when(isLeader, [&] {
    NVVM::MembarOp::create(builder, NVVM::MemScopeKind::GPU);
    increment(getFinished(round), builder.getI32Type());
  });
}

/// This wait ends on an abort too, since every chunk is in the hands of a
/// running block whose own waits do.
void RoundBuilder::waitForChunks(Value round, Value chunks) {
  Type i32 = builder.getI32Type();
  Value all = builder.createOrFold<arith::TruncIOp>(i32, chunks);
  repeat(builder, {}, [&](ValueRange) {
    Value done = LLVM::LoadOp::create(builder, i32, getFinished(round),
                                      alignof(int32_t), /*isVolatile=*/true);
    return Values{builder.less(done, all)};
  });
  NVVM::MembarOp::create(builder, NVVM::MemScopeKind::GPU);
}

void RoundBuilder::build(Value grid, Value chunks, Value chunkLines) {
  Value last = repeat(builder, builder.i64(0), [&](ValueRange) {
    Value word = takeTicket(), ticket = getTicketOf(word);
    Value hasChunk = builder.less(ticket, chunks);
    builder.when(hasChunk, [&] {
      Value begin = builder.mul(ticket, chunkLines);
      runChunk(getRoundOf(builder, word), begin,
               builder.add(begin, chunkLines));
    });
    return Values{hasChunk, word};
  })[0];

  builder.when(isLeader, [&] {
    // Each block ends on one ticket with no chunk, so the last ticket is known.
    Value round = getRoundOf(builder, last), one = builder.i64(1);
    builder.when(builder.equal(builder.add(getTicketOf(last), one),
                               builder.add(chunks, grid)),
                 [&] {
                   Value next = builder.add(round, one);
                   builder.store(builder.i32(0), getFinished(next),
                                 builder.getI32Type());
                   LLVM::AtomicRMWOp::create(
                       builder, LLVM::AtomicBinOp::xchg, getTickets(),
                       builder.shiftLeft(next, builder.i64(32)),
                       LLVM::AtomicOrdering::monotonic, "device");
                 });
    waitForChunks(round, chunks);
  });
  builder.barrier();
}

void dtensor::emitRound(DeviceBuilder &builder, CodeBuilder &host,
                        const PeerGroup &group, ArrayRef<Message> messages,
                        Value lines, Value grid, int64_t threads) {
  // Chunks are as short as they can be while no block needs to take two.
  Value one = host.i64(1), blockSize = host.i64(threads);
  Value steps = host.ceilDiv(lines, host.mul(host.max(grid, one), blockSize));
  Value chunkLines = host.mul(host.max(steps, one), blockSize);
  Value chunks = host.ceilDiv(lines, chunkLines);
  builder.when(builder.less(builder.i64(0), lines), [&] {
    RoundBuilder(builder, group, messages, lines, threads)
        .build(grid, chunks, chunkLines);
  });
}
