//===- Nccl.cpp - Collectives as NCCL calls -------------------------------===//
//
// The only lowering of collectives. A CPU program makes the same NCCL calls as
// a GPU program, and the runtime decides which implementation they resolve to.
//
//===----------------------------------------------------------------------===//

#include "Program/Patterns.h"
#include "dtensor/Support/ElementBytes.h"

#include <nccl.h>

using namespace mlir;
using namespace mlir::collective;
using namespace mlir::dtensor;

static std::optional<ncclDataType_t> getNcclType(Type element) {
  switch (element.isIndex() ? DTENSOR_I64
                            : getAbiType(element).value_or(DTENSOR_I16)) {
  case DTENSOR_BOOL:
    return ncclUint8;
  case DTENSOR_I8:
    return ncclInt8;
  case DTENSOR_I32:
    return ncclInt32;
  case DTENSOR_I64:
    return ncclInt64;
  case DTENSOR_F16:
    return ncclFloat16;
  case DTENSOR_BF16:
    return ncclBfloat16;
  case DTENSOR_F32:
    return ncclFloat32;
  case DTENSOR_F64:
    return ncclFloat64;
  case DTENSOR_I16:
    break;
  }
  return std::nullopt;
}

/// Booleans must stay 0 or 1, so their sum is a maximum and their product a
/// minimum.
static ncclRedOp_t getNcclOp(Reduction reduction, Type element) {
  bool isBoolean = element.isInteger(1);
  switch (reduction) {
  case Reduction::Sum:
    return isBoolean ? ncclMax : ncclSum;
  case Reduction::Product:
    return isBoolean ? ncclMin : ncclProd;
  case Reduction::Avg:
    return ncclAvg;
  case Reduction::Max:
    return ncclMax;
  case Reduction::Min:
    return ncclMin;
  }
  llvm_unreachable("unknown reduction");
}

/// The ranks that this one receives from and sends to, as i32.
static std::pair<Value, Value> getPeers(AbiBuilder &host, PermuteOp op) {
  ArrayRef<int64_t> mesh = getEnclosingMesh(op).getShape();
  Value rank = host.i64(0);
  for (unsigned axis : getGroupAxes(op))
    rank = host.add(host.mul(rank, host.i64(mesh[axis])),
                    host.loadElement(offsetof(DTensorFrame, coordinates), axis,
                                     host.getI64Type()));

  SmallVector<int32_t> table(2 * op.getSources().size());
  for (auto [target, source] : llvm::enumerate(op.getSources())) {
    table[2 * target] = static_cast<int32_t>(source);
    table[2 * source + 1] = static_cast<int32_t>(target);
  }
  Type i32 = host.getI32Type();
  Value row = host.address(host.addTable(table), i32, host.add(rank, rank));
  Value source = host.load(row, i32);
  return {source, host.load(host.address(row, i32, host.i64(1)), i32)};
}

namespace {
/// The arguments that all of NCCL's calls have.
struct Transfer {
  Value send, receive, count, type, communicator, stream;
};
} // namespace

/// Fails with a message if NCCL cannot run `op`.
static FailureOr<Transfer> describe(AbiBuilder &host, StartOpInterface op) {
  bool hasStream = isa<program::OnCollectiveStreamOp>(op->getParentOp());
  if (host.manifest.isForGpu() && !hasStream)
    return op.emitError("this collective has no stream of its own; run "
                        "--dtensor-assign-streams first");
  if (!op->use_empty())
    return op.emitError("this collective still has a 'collective.wait', which "
                        "cannot be converted");
  View input = AbiBuilder::getView(op.getInput());
  // NCCL's count is the number of elements for one rank, not for the whole
  // group.
  if (isa<ReduceScatterOp, AllToAllOp>(*op))
    input.sizes.erase(input.sizes.begin());
  Size elements = input.getNumElements();
  std::optional<ncclDataType_t> known = getNcclType(input.element);
  if (!known && isa<AllReduceOp, ReduceScatterOp>(*op))
    return op.emitError("NCCL cannot reduce elements of type ")
           << input.element;
  if (!known)
    elements = elements * getElementBytes(input.element);
  int64_t group =
      host.manifest.intern("groups", llvm::json::Array(getGroupAxes(op)));
  return Transfer{
      input.pointer,
      AbiBuilder::getView(op.getOutput()).pointer,
      host.i64(elements),
      host.i32(known.value_or(ncclUint8)),
      host.loadElement(offsetof(DTensorFrame, communicators), group,
                       host.getPointerType()),
      hasStream ? host.loadPointer(offsetof(DTensorFrame, collectiveStream))
                : host.null()};
}

static LogicalResult callCollective(AbiBuilder &host, StartOpInterface op,
                                    StringRef callee,
                                    std::optional<Reduction> reduction = {}) {
  FailureOr<Transfer> transfer = describe(host, op);
  if (failed(transfer))
    return failure();
  Values arguments{transfer->send, transfer->receive, transfer->count,
                   transfer->type};
  if (reduction)
    arguments.push_back(host.i32(
        getNcclOp(*reduction, op.getInput().getType().getElementType())));
  arguments.append({transfer->communicator, transfer->stream});
  host.call(callee, arguments);
  return success();
}

static LogicalResult convertAllReduce(AbiBuilder &host, AllReduceOp op) {
  return callCollective(host, op, "ncclAllReduce", op.getReduction());
}

static LogicalResult convertReduceScatter(AbiBuilder &host,
                                          ReduceScatterOp op) {
  return callCollective(host, op, "ncclReduceScatter", op.getReduction());
}

static LogicalResult convertAllGather(AbiBuilder &host, AllGatherOp op) {
  return callCollective(host, op, "ncclAllGather");
}

static LogicalResult convertAllToAll(AbiBuilder &host, AllToAllOp op) {
  return callCollective(host, op, "ncclAlltoAll");
}

static LogicalResult convertPermute(AbiBuilder &host, PermuteOp op) {
  FailureOr<Transfer> transfer = describe(host, op);
  if (failed(transfer))
    return failure();
  auto [send, receive, count, type, communicator, stream] = *transfer;
  auto [source, target] = getPeers(host, op);
  host.call("ncclGroupStart", {});
  host.call("ncclSend", {send, count, type, target, communicator, stream});
  host.call("ncclRecv", {receive, count, type, source, communicator, stream});
  host.call("ncclGroupEnd", {});
  return success();
}

static Value convertPeers(AbiBuilder &host, program::PeersOp op) {
  int64_t group =
      host.manifest.intern("groups", llvm::json::Array(op.getAxes()));
  host.manifest.intern("peer_groups", group);
  return host.loadElement(offsetof(DTensorFrame, peers), group, op.getType());
}

//===----------------------------------------------------------------------===//
// Streams and events
//===----------------------------------------------------------------------===//

/// The collectives in the body have been converted already.
static void convertStream(AbiBuilder &host, program::OnCollectiveStreamOp op) {
  if (op.getGrouped())
    host.call("ncclGroupStart", {});
  op->getBlock()->getOperations().splice(op->getIterator(),
                                         op.getBody()->getOperations());
  if (op.getGrouped())
    host.call("ncclGroupEnd", {});
}

template <typename OpT>
static std::pair<Value, Value> loadEventAndStream(AbiBuilder &host, OpT op) {
  int64_t event = op.getEventAttr().getInt();
  host.manifest.addEvent(event);
  return {host.loadElement(offsetof(DTensorFrame, events), event,
                           host.getPointerType()),
          host.loadPointer(op.getStream() == "compute"
                               ? offsetof(DTensorFrame, computeStream)
                               : offsetof(DTensorFrame, collectiveStream))};
}

static void convertRecord(AbiBuilder &host, program::RecordEventOp op) {
  auto [event, stream] = loadEventAndStream(host, op);
  host.call("cudaEventRecord", {event, stream});
}

static void convertWait(AbiBuilder &host, program::WaitEventOp op) {
  auto [event, stream] = loadEventAndStream(host, op);
  host.call("cudaStreamWaitEvent", {stream, event, host.i32(0)});
}

void dtensor::addNcclPatterns(ProgramPatterns &patterns) {
  patterns.add(convertAllReduce);
  patterns.add(convertReduceScatter);
  patterns.add(convertAllGather);
  patterns.add(convertAllToAll);
  patterns.add(convertPermute);
  patterns.add(convertPeers);
  patterns.add(convertStream);
  patterns.add(convertRecord);
  patterns.add(convertWait);
}
