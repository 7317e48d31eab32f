//===- CollectiveOps.cpp - Communication between ranks --------------------===//

#include "dtensor/Dialect/Collective/IR/Collective.h"

#include "dtensor/Dialect/DTensor/IR/GraphFile.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::collective;
using dtensor::MeshAttr;

static ParseResult
parseFutureTypes(OpAsmParser &parser,
                 const std::optional<OpAsmParser::UnresolvedOperand> &output,
                 Type &outputType, Type &futureType) {
  ShapedType valueType;
  if (parser.parseType(valueType))
    return failure();
  if (output)
    outputType = valueType;
  futureType = FutureType::get(valueType);
  return success();
}

static void printFutureTypes(OpAsmPrinter &printer, Operation *, Value, Type,
                             FutureType futureType) {
  printer << futureType.getValueType();
}

static ParseResult parseWaitTypes(OpAsmParser &parser, Type &futureType,
                                  Type &resultType) {
  ShapedType valueType;
  if (parser.parseType(valueType))
    return failure();
  if (isa<TensorType>(valueType))
    resultType = valueType;
  futureType = FutureType::get(valueType);
  return success();
}

static void printWaitTypes(OpAsmPrinter &printer, Operation *,
                           FutureType futureType, Type) {
  printer << futureType.getValueType();
}

#include "dtensor/Dialect/Collective/IR/CollectiveDialect.cpp.inc"
#include "dtensor/Dialect/Collective/IR/CollectiveInterfaces.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "dtensor/Dialect/Collective/IR/CollectiveTypes.cpp.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Collective/IR/CollectiveOps.cpp.inc"

void CollectiveDialect::initialize() {
  addTypes<FutureType>();
  addOperations<
#define GET_OP_LIST
#include "dtensor/Dialect/Collective/IR/CollectiveOps.cpp.inc"
      >();
  addInterfaces<dtensor::GraphBytecodeInterface>();
}

//===----------------------------------------------------------------------===//
// Groups
//===----------------------------------------------------------------------===//

static FailureOr<unsigned> verifyAxis(Operation *op, StringRef name) {
  MeshAttr mesh = dtensor::getEnclosingMesh(op);
  if (!mesh)
    return op->emitOpError("must be in a function with a 'dtensor.mesh'");
  if (std::optional<unsigned> axis = mesh.findAxis(name))
    return *axis;
  return op->emitOpError("names the axis '")
         << name << "', which " << mesh << " does not have";
}

dtensor::Axes collective::getGroupAxes(StartOpInterface op) {
  MeshAttr mesh = dtensor::getEnclosingMesh(op);
  dtensor::Axes axes;
  for (StringRef name : op.getAxes().getAsValueRange<StringAttr>())
    if (std::optional<unsigned> axis = mesh.findAxis(name))
      axes.push_back(*axis);
  return axes;
}

int64_t collective::getGroupSize(StartOpInterface op) {
  return dtensor::groupSize(dtensor::getEnclosingMesh(op).getShape(),
                            getGroupAxes(op));
}

//===----------------------------------------------------------------------===//
// Starts
//===----------------------------------------------------------------------===//

namespace {
/// Whether the input and the result of a collective have a leading dimension
/// with one block for each rank of the group.
struct Stacked {
  bool input;
  bool result;
};
} // namespace

static LogicalResult verifyStart(StartOpInterface op, Stacked stacked) {
  if (op.getAxes().empty())
    return op.emitOpError("needs at least one axis");
  for (StringRef name : op.getAxes().getAsValueRange<StringAttr>())
    if (failed(verifyAxis(op, name)))
      return failure();
  dtensor::Axes axes = getGroupAxes(op);
  if (llvm::adjacent_find(axes, std::greater_equal<>()) != axes.end())
    return op.emitOpError("must list its axes once each, in the mesh's order");
  for (Operation *user : op->getUsers())
    if (!isa<WaitOp, ExchangeOp, SkipOp>(user))
      return op.emitOpError("gives its future to '")
             << user->getName() << "', which cannot take it";

  ShapedType input = op.getInput().getType();
  ShapedType result = op.getFuture().getType().getValueType();
  bool typesMatch =
      op.getOutput()
          ? isa<MemRefType>(input) && op.getOutput().getType() == Type(result)
          : dtensor::isUnplaced(input) && dtensor::isUnplaced(result);
  if (!typesMatch)
    return op.emitOpError("works on tensors with no encoding, or from a memref "
                          "into a memref of the future's type");

  int64_t size = getGroupSize(op);
  ArrayRef<int64_t> block = input.getShape();
  if (stacked.input) {
    if (block.empty() || block.front() != size)
      return op.emitOpError("needs one block for each of the group's ")
             << size << " ranks along the first dimension of " << input;
    block = block.drop_front();
  }
  SmallVector<int64_t> expected(block);
  if (stacked.result)
    expected.insert(expected.begin(), size);
  if (result.getShape() != ArrayRef(expected) ||
      result.getElementType() != input.getElementType())
    return op.emitOpError("gives ")
           << RankedTensorType::get(expected, input.getElementType()) << " on "
           << size << " ranks, not " << result;
  return success();
}

template <typename OpT>
static LogicalResult verifyReducingStart(OpT op, Stacked stacked) {
  Type elementType = getElementTypeOrSelf(op.getInput());
  if (auto misfit = dtensor::explainMisfit(
          dtensor::Placement::partial(op.getReduction()), {}, elementType))
    return op.emitOpError("cannot reduce ") << elementType << ": " << *misfit;
  return verifyStart(op, stacked);
}

LogicalResult AllReduceOp::verify() {
  return verifyReducingStart(*this, {.input = false, .result = false});
}

LogicalResult AllGatherOp::verify() {
  return verifyStart(*this, {.input = false, .result = true});
}

LogicalResult ReduceScatterOp::verify() {
  return verifyReducingStart(*this, {.input = true, .result = false});
}

LogicalResult AllToAllOp::verify() {
  return verifyStart(*this, {.input = true, .result = true});
}

LogicalResult PermuteOp::verify() {
  if (failed(verifyStart(*this, {.input = false, .result = false})))
    return failure();
  SmallVector<int64_t> sorted(getSources());
  llvm::sort(sorted);
  if (!llvm::equal(sorted, llvm::seq(getGroupSize(*this))))
    return emitOpError("needs a permutation of the group's ")
           << getGroupSize(*this) << " ranks, not [" << getSources() << "]";
  return success();
}

using Effects = SmallVectorImpl<MemoryEffects::EffectInstance>;

namespace {
/// Stands for the other ranks, which rely on each collective to run, and to run
/// in order. Writing to this resource keeps a collective from being erased or
/// reordered.
struct Peers : SideEffects::Resource::Base<Peers> {
  StringRef getName() final { return "<Peers>"; }
};
} // namespace

template <typename OpT>
static void getStartEffects(OpT op, Effects &effects) {
  effects.emplace_back(MemoryEffects::Write::get(), Peers::get());
  for (OpOperand &output : op.getOutputMutable()) {
    effects.emplace_back(MemoryEffects::Read::get(), &op.getInputMutable());
    effects.emplace_back(MemoryEffects::Write::get(), &output);
  }
}

void AllReduceOp::getEffects(Effects &out) { getStartEffects(*this, out); }
void AllGatherOp::getEffects(Effects &out) { getStartEffects(*this, out); }
void ReduceScatterOp::getEffects(Effects &out) { getStartEffects(*this, out); }
void AllToAllOp::getEffects(Effects &out) { getStartEffects(*this, out); }
void PermuteOp::getEffects(Effects &out) { getStartEffects(*this, out); }

//===----------------------------------------------------------------------===//
// WaitOp
//===----------------------------------------------------------------------===//

void WaitOp::build(OpBuilder &builder, OperationState &state, Value future,
                   ValueRange kept) {
  ShapedType valueType = cast<FutureType>(future.getType()).getValueType();
  build(builder, state, dyn_cast<RankedTensorType>(valueType), future, kept);
}

LogicalResult WaitOp::verify() {
  if (!getStart())
    return emitOpError("needs a future that comes straight from a collective");
  Type expected =
      dyn_cast<RankedTensorType>(getFuture().getType().getValueType());
  if ((getResult() ? getResult().getType() : Type()) != expected)
    return emitOpError(
        "must give the future's tensor, or nothing for a memref");
  return success();
}

void WaitOp::getEffects(Effects &effects) {
  effects.emplace_back(MemoryEffects::Write::get(), Peers::get());
  // The collective may access its buffers at any time up to the wait, so no
  // memory access may be moved across the wait.
  if (!getResult()) {
    effects.emplace_back(MemoryEffects::Read::get());
    effects.emplace_back(MemoryEffects::Write::get());
  }
}

LogicalResult WaitOp::canonicalize(WaitOp op, PatternRewriter &rewriter) {
  StartOpInterface start = op.getStart();
  if (!op.getResult() || op.getResult().getType() != start.getInput().getType())
    return failure();
  auto permute = dyn_cast<PermuteOp>(*start);
  if (permute ? !llvm::is_sorted(permute.getSources())
              : getGroupSize(start) != 1)
    return failure();
  rewriter.replaceOp(op, start.getInput());
  if (start->use_empty())
    rewriter.eraseOp(start);
  return success();
}

//===----------------------------------------------------------------------===//
// ExchangeOp
//===----------------------------------------------------------------------===//

ExchangeOp ExchangeOp::find(StartOpInterface start) {
  auto user = llvm::find_if(start->getUsers(), llvm::IsaPred<ExchangeOp>);
  return user == start->user_end() ? nullptr : cast<ExchangeOp>(*user);
}

SmallVector<StartOpInterface> ExchangeOp::getStarts() {
  return llvm::map_to_vector(getFutures(), [](Value future) {
    return future.getDefiningOp<StartOpInterface>();
  });
}

LogicalResult ExchangeOp::verify() {
  if (getFutures().empty())
    return emitOpError("needs at least one collective");
  Block *block = (*this)->getBlock();
  StartOpInterface previous;
  for (StartOpInterface start : getStarts()) {
    if (!start || start->getBlock() != block || !start.getOutput() ||
        isa<PermuteOp>(*start))
      return emitOpError("takes only collectives of its own block that work on "
                         "memrefs, and no permute");
    if (previous && (previous.getAxes() != start.getAxes() ||
                     !previous->isBeforeInBlock(start)))
      return emitOpError("needs collectives over the same axes, in the order "
                         "in which they start");
    for (Operation *user : start->getUsers())
      if (user != *this && (!isa<WaitOp>(user) || user->getBlock() != block ||
                            user->isBeforeInBlock(*this)))
        return emitOpError("must be a collective's only exchange, and come "
                           "before its wait");
    previous = start;
  }
  return success();
}

void ExchangeOp::getEffects(Effects &effects) {
  effects.emplace_back(MemoryEffects::Write::get(), Peers::get());
  effects.emplace_back(MemoryEffects::Read::get());
  effects.emplace_back(MemoryEffects::Write::get());
}

//===----------------------------------------------------------------------===//
// LocalOp
//===----------------------------------------------------------------------===//

LogicalResult LocalOp::verifyRegions() {
  if (!llvm::equal(getInputs().getTypes(), getBody()->getArgumentTypes()))
    return emitOpError("has operands of types ")
           << getInputs().getTypes() << ", but its body takes "
           << getBody()->getArgumentTypes();
  TypeRange yielded = getBody()->getTerminator()->getOperandTypes();
  if (!llvm::equal(getResultTypes(), yielded))
    return emitOpError("gives ")
           << getResultTypes() << ", but its body yields " << yielded;
  return success();
}

//===----------------------------------------------------------------------===//
// CoordinateOp
//===----------------------------------------------------------------------===//

LogicalResult CoordinateOp::verify() { return verifyAxis(*this, getAxis()); }

void CoordinateOp::inferResultRanges(ArrayRef<ConstantIntRanges>,
                                     SetIntRangeFn setRange) {
  MeshAttr mesh = dtensor::getEnclosingMesh(*this);
  int64_t size = mesh.getShape()[mesh.findAxis(getAxis()).value_or(0)];
  constexpr unsigned width = IndexType::kInternalStorageBitWidth;
  setRange(getResult(), ConstantIntRanges::fromUnsigned(
                            APInt(width, 0), APInt(width, size - 1)));
}
