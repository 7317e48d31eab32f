//===- Exchanges.cpp - Outlining collectives over peer memory -------------===//

#include "GPU/Peers/Exchanges.h"

#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Support/ElementBytes.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::collective;
using namespace mlir::dtensor;

Exchanges::Exchanges(Outliner &outliner, Launcher &launcher)
    : outliner(outliner), launcher(launcher), host(outliner.host) {
  outliner.addPattern<AllReduceOp, AllGatherOp, ReduceScatterOp, AllToAllOp>(
      std::bind_front(&Exchanges::outlineStart, this));
  outliner.addPattern<ExchangeOp>(
      std::bind_front(&Exchanges::outlineExchange, this));
  outliner.addPattern<WaitOp>([this](WaitOp op) {
    WaitOp::create(host,
                   this->outliner.getHostValues().getScalar(op.getFuture()));
  });
}

static int64_t getMostLines(ExchangeOp exchange) {
  return std::min(exchange.getLimitAttr().getInt() / lineBytes, slotLines);
}

Exchanges::Member &Exchanges::getMember(ExchangeOp exchange,
                                        StartOpInterface start, View input) {
  Round &round = rounds[exchange];
  if (round.members.empty()) {
    Axes axes = getGroupAxes(start);
    round.group = {
        program::PeersOp::create(host, llvm::to_vector_of<int64_t>(axes)),
        getGroupSize(start)};
    round.lines = round.mostLines = host.i64(0);
  }
  auto *known = llvm::find_if(
      round.members, [&](const Member &each) { return each.start == start; });
  if (known != round.members.end())
    return *known;

  Message message;
  message.isScattered = isa<ReduceScatterOp, AllToAllOp>(*start);
  if (message.isScattered)
    input.sizes.erase(input.sizes.begin());
  message.elements = input.getNumElements();
  message.element = input.element;
  message.input = input.pointer;
  message.isSent = host.integer(host.getI1Type(), 0);
  TypeSwitch<Operation *>(start).Case<AllReduceOp, ReduceScatterOp>(
      [&](auto op) { message.reduction = op.getReduction(); });

  // Every rank has the same sizes and verdict, and so decides alike.
  Value lines =
      host.ceilDiv(host.i64(message.elements),
                   host.i64(lineBytes / getElementBytes(message.element)));
  Value limit = host.i64(getMostLines(exchange));
  Value hasNoPeers =
      LLVM::ICmpOp::create(host, LLVM::ICmpPredicate::eq, round.group.peers,
                           LLVM::ZeroOp::create(host, host.getPointerType()));
  Value usesNccl =
      host.either(hasNoPeers, host.less(limit, host.add(round.lines, lines)));
  message.firstLine = round.lines;
  message.lines = host.select(usesNccl, host.i64(0), lines);
  round.lines = host.add(round.lines, message.lines);
  round.mostLines = host.min(host.add(round.mostLines, lines), limit);
  return round.members.emplace_back(Member{start, message, usesNccl});
}

/// The first op after `op` that is no view, no arithmetic and no allocation.
static Operation *getNextStep(Operation *op) {
  do
    op = op->getNextNode();
  while (op && (isMemoryEffectFree(op) || isa<memref::AllocOp>(op)));
  return op;
}

/// Whether words that are sent at `start` wait in the inboxes for `exchange`
/// alone. A handler of the caller's may fail, or run another program.
static bool isNextToReceive(ExchangeOp exchange, StartOpInterface start) {
  return std::none_of(
      start->getIterator(), exchange->getIterator(),
      llvm::IsaPred<ExchangeOp, compute::FallbackOp, memref::DeallocOp>);
}

std::optional<Exchanges::EarlySend>
Exchanges::sendEarly(Operation *producer, Value buffer, Value isLaunched) {
  Operation *next = getNextStep(producer);
  if (!isa_and_present<AllReduceOp, AllGatherOp>(next))
    return std::nullopt;
  auto start = cast<StartOpInterface>(next);
  ExchangeOp exchange = ExchangeOp::find(start);
  // A kernel that finishes a round does not know the number of the next.
  if (!exchange || !isNextToReceive(exchange, start) || launcher.hasPrelude() ||
      getWholeSource(buffer) != getWholeSource(start.getInput()))
    return std::nullopt;
  Member &member =
      getMember(exchange, start, outliner.getHostValues().getView(buffer));
  member.message.isSent = isLaunched;
  return EarlySend{rounds[exchange].group, member.message};
}

LogicalResult Exchanges::outlineStart(StartOpInterface start) {
  ExchangeOp exchange = ExchangeOp::find(start);
  if (!exchange)
    return outliner.outlineCollective(start);
  if (getGroupSize(start) > DTENSOR_MAX_PEERS)
    return exchange.emitOpError("is over ")
           << getGroupSize(start) << " ranks, but peer memory serves at most "
           << int{DTENSOR_MAX_PEERS};
  const HostValues &values = outliner.getHostValues();
  Member &member = getMember(exchange, start, values.getView(start.getInput()));
  member.message.output = values.getView(start.getOutput()).pointer;
  member.message.site = host.add(program::FirstSiteOp::create(host),
                                 host.i64(outliner.countCollectives()));
  Value isOverPeers = host.negate(member.usesNccl);
  if (failed(outliner.outlineCollective(start, member.usesNccl)))
    return failure();
  SkipOp::create(host, values.getScalar(start.getFuture()), isOverPeers);
  return success();
}

void Exchanges::outlineExchange(ExchangeOp op) {
  Round round = std::move(rounds[op]);
  rounds.erase(op);
  SmallVector<Message, 1> messages;
  SmallVector<Value> futures;
  Launch work{"collective", "", round.members.front().message.element, {}, {}};
  for (const Member &member : round.members) {
    messages.push_back(member.message);
    futures.push_back(
        outliner.getHostValues().getScalar(member.start->getResult(0)));
    StringRef kind = member.start->getName().stripDialect();
    work.name = work.name.empty() || work.name == kind ? kind : "collectives";
  }
  Size bytes = Size(round.lines) * lineBytes;
  work.bytes = {bytes * 2 * round.group.ranks};
  work.details = {{"Peers", {round.group.ranks}}};

  // A kernel that polls may keep NCCL's from starting. So no rank may wait for
  // NCCL before its round while another polls first. Only the first wait is
  // sure to come before the same kernel on all ranks, but the others do not
  // matter if NCCL carries all of the round or none.
  bool isAllOrNone = Size(round.mostLines).getConstant().value_or(slotLines) <
                     getMostLines(op);
  auto first = dyn_cast_or_null<WaitOp>(op->getNextNode());
  if (!isAllOrNone) {
    Value kept =
        first ? outliner.getHostValues().getScalar(first.getFuture()) : nullptr;
    llvm::erase_if(futures, [&](Value future) { return future != kept; });
  }
  launcher.addPrelude(
      {[group = round.group, messages, &host = host](
           DeviceBuilder &builder, Value lines, Value grid, int64_t threads) {
         emitRound(builder, host, group, messages, lines, grid, threads);
       },
       round.lines, round.mostLines, roundSharedBytes, work,
       [futures](Operation *later) {
         auto wait = dyn_cast<WaitOp>(later);
         return wait && llvm::is_contained(futures, wait.getFuture());
       }});
}
