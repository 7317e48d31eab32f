//===- Outliner.cpp - From a planned function to host code ----------------===//

#include "Outline/Outliner.h"

#include "Outline/LaunchWork.h"
#include "Outline/Regions.h"
#include "Program/Symbols.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/DTensor/IR/ConstantAttrs.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "dtensor/Dialect/Utils/ShardBuilder.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;
using namespace mlir::dtensor;

FailureOr<func::FuncOp> dtensor::findProgram(ModuleOp module) {
  if (!module.getOps<program::ManifestOp>().empty())
    return emitError(module.getLoc(), "this program is outlined already");
  auto functions =
      llvm::filter_to_vector(module.getOps<func::FuncOp>(),
                             [](func::FuncOp op) { return op.isPublic(); });
  if (functions.size() != 1)
    return emitError(module.getLoc(),
                     "a program needs exactly one public function, not ")
           << functions.size();
  func::FuncOp function = functions.front();
  if (!function->hasAttr(attr_names::perRank) || !getEnclosingMesh(function))
    return function.emitError("'") << function.getName()
                                   << "' is not a per-rank function with a "
                                      "mesh; run --dtensor-spmd first";
  if (failed(verifyLimits(function)) || failed(verifyStraightLine(function)))
    return failure();
  return function;
}

Outliner::Outliner(func::FuncOp function, StringRef target, StringRef chip)
    : module(function->getParentOfType<ModuleOp>()), host(function),
      launches(host), values(host), function(function), manifest(target, chip),
      shapes(function), bounds(function, shapes) {
  using namespace collective;
  addPattern<memref::AllocOp>(std::bind_front(&Outliner::bindAllocation, this));
  addPattern<memref::GetGlobalOp>(std::bind_front(&Outliner::bindGlobal, this));
  addPattern<scf::WhileOp>([this](scf::WhileOp op) {
    return flow::isRegion(op) ? outlineLoop(op) : outlineScalar(op);
  });
  addPattern<scf::IfOp>([this](scf::IfOp op) {
    return flow::isRegion(op) ? outlineBranch(op) : outlineScalar(op);
  });
  addPattern<memref::DeallocOp>(
      std::bind_front(&Outliner::outlineRelease, this));
  addPattern<CoordinateOp>(std::bind_front(&Outliner::bindCoordinate, this));
  addPattern<AllReduceOp, AllGatherOp, ReduceScatterOp, AllToAllOp, PermuteOp>(
      [this](StartOpInterface start) { return outlineCollective(start); });
  addPattern<compute::FallbackOp>([this](compute::FallbackOp op) {
    Launch launch = describeByOperands(op, values);
    launch.name = op.getCallee();
    launches.add(launch);
    keep(op);
  });
}

LogicalResult Outliner::run() {
  if (failed(manifest.describe(function)))
    return failure();
  normalizeLinalgOps(function);

  int64_t position = function.getNumArguments() - getNumSizes(function) -
                     getNumConstants(function);
  for (Value result : function.front().getTerminator()->getOperands()) {
    memref::AllocOp alloc = getWholeAllocation(result);
    if (!alloc || !resultBuffers.try_emplace(alloc, position++).second)
      return function.emitError("each result must be an allocation of its own; "
                                "run --dtensor-bufferize first");
  }
  auto body = function.front().without_terminator();
  if (failed(bindArguments()))
    return failure();
  for (Operation &op : body) {
    host.setLoc(op.getLoc());
    if (failed(outline(&op)))
      return failure();
  }
  finishBlock();
  eraseTriviallyDeadOps(host.getFunction().getBody());
  finishBody();
  // Each launch has computed its own sizes, most of which it shares.
  IRRewriter rewriter(module.getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, host.getFunction());
  if (!measures.sizes.empty()) {
    measureExtents();
    emitMeasure(module, measures);
  }

  for (Operation &op : llvm::make_early_inc_range(module))
    if (isa<func::FuncOp, memref::GlobalOp>(op) && &op != host.getFunction())
      op.erase();
  manifest.set("constant_bytes", constants.getBytes().size());
  if (!constants.getBytes().empty())
    exportBytes(host.getFunction(), "dtensor_constants", constants.getBytes());
  host.setInsertionPointToEnd(module.getBody());
  program::ManifestOp::create(host, module.getLoc(),
                              manifest.getAttribute(module.getContext()));
  return success();
}

LogicalResult Outliner::bindArguments() {
  measures.sizes = shapes.getArguments();
  for (auto [index, size] : llvm::enumerate(measures.sizes))
    values.bindScalar(
        size, program::SizeOp::create(host, index,
                                      shapes.getDeclared()[index].typical));
  for (BlockArgument argument :
       function.getArguments().drop_back(measures.sizes.size())) {
    unsigned index = argument.getArgNumber();
    auto placed = cast<RankedTensorType>(
        function.getArgAttrOfType<TypeAttr>(index, attr_names::global)
            .getValue());
    OpBuilder builder(function.getBody());
    Operation *bodyStart = &function.front().front();
    ShardBuilder shards(builder, argument.getLoc(), getEnclosingMesh(function));
    SizeBuilder sizes(builder, argument.getLoc(), shapes);
    SmallVector<Value> dynamicSizes;
    for (auto [size, known] : llvm::zip_equal(
             shards.shape(placed, buildGlobalShape(
                                      sizes, function.getArgAttrDict(index))),
             cast<MemRefType>(argument.getType()).getShape()))
      if (ShapedType::isDynamic(known))
        dynamicSizes.push_back(
            getValueOrCreateConstantIndexOp(builder, argument.getLoc(), size));
    for (Operation &op :
         llvm::make_range(function.front().begin(), bodyStart->getIterator()))
      if (failed(outline(&op)))
        return failure();
    Attribute contents = function.getArgAttr(index, attr_names::constant);
    if (!contents)
      values.bindDense(argument, program::BufferOp::create(host, index),
                       dynamicSizes);
    else if (failed(bindConstant(argument, contents, placed, dynamicSizes)))
      return failure();
  }
  return success();
}

void Outliner::measureExtents() {
  SizeBuilder sizes(OpBuilder(function.front().getTerminator()),
                    function.getLoc(), shapes);
  for (ArrayAttr side :
       {function.getArgAttrsAttr(), function.getResAttrsAttr()})
    for (Attribute attrs : side ? side.getValue() : ArrayRef<Attribute>())
      if (cast<DictionaryAttr>(attrs).contains(attr_names::global))
        llvm::append_range(
            measures.extents,
            decomposeMixedValues(
                buildGlobalShape(sizes, cast<DictionaryAttr>(attrs)))
                .second);
}

bool Outliner::isMeasurable(Value index) {
  return !measures.sizes.empty() && index.getType().isIndex() &&
         Shapes::dependsOnlyOnSizes(shapes.lift(index));
}

/// If `op` asserts a condition on the sizes alone, moves it to
/// `dtensor_measure`, which rejects bad sizes before anything runs.
bool Outliner::addToMeasure(Operation *op) {
  auto check = dyn_cast<cf::AssertOp>(op);
  if (!check || measures.sizes.empty() || op->getParentOp() != function)
    return false;
  auto compare = check.getArg().getDefiningOp<arith::CmpIOp>();
  if (!matchPattern(check.getArg(), m_Constant()) &&
      (!compare || !isMeasurable(compare.getLhs()) ||
       !isMeasurable(compare.getRhs())))
    return false;
  measures.checks.push_back(
      {check.getArg(), manifest.addSizeCheck(op->getLoc(), check.getMsg())});
  return true;
}

LogicalResult Outliner::bindAllocation(memref::AllocOp alloc) {
  MemRefType type = alloc.getType();
  Value pointer;
  if (auto it = resultBuffers.find(alloc); it != resultBuffers.end()) {
    pointer = program::BufferOp::create(host, it->second);
  } else if (alloc->getParentOp() == function && type.getRank() == 1 &&
             type.getElementType().isInteger(8) &&
             (type.hasStaticShape() || isMeasurable(alloc.getOperand(0)))) {
    int64_t typical =
        shapes.evaluate(shapes.getSize(alloc, 0), Sizes::Sample::Typical);
    OpBuilder builder(alloc);
    Value bytes = getValueOrCreateConstantIndexOp(
        builder, alloc.getLoc(), alloc.getMixedSizes().front());
    if (isRegion(alloc)) {
      FailureOr<llvm::json::Object> record = describeRegion(alloc);
      if (failed(record))
        return failure();
      (*record)["bytes"] = typical;
      measures.regionBytes.push_back(bytes);
      pointer = program::RegionOp::create(
          host, manifest.append("regions", std::move(*record)));
    } else if (!measures.workspaceBytes) {
      manifest.set("workspace_bytes", typical);
      measures.workspaceBytes = bytes;
      pointer = program::WorkspaceOp::create(host);
    }
  }
  if (!pointer || !type.getLayout().isIdentity())
    return alloc.emitError(
        "a program allocates no memory; run --dtensor-plan-memory first");
  values.bindDense(alloc, pointer, alloc.getDynamicSizes());
  return success();
}

LogicalResult Outliner::bindConstant(Value buffer, Attribute contents,
                                     ShapedType type, ValueRange dynamicSizes) {
  if (!isSupportedElement(type.getElementType()))
    return emitError(buffer.getLoc(),
                     "cannot generate code for elements of type ")
           << type.getElementType();
  FailureOr<Constants::Place> place =
      constants.add(contents, type, buffer.getLoc());
  if (failed(place))
    return failure();
  Value shard = host.i64(0);
  for (unsigned axis : place->axes)
    shard = host.add(
        host.mul(shard, host.i64(getEnclosingMesh(function).getShape()[axis])),
        program::CoordinateOp::create(host, axis));
  Value offset = host.add(host.i64(place->offset),
                          host.mul(shard, host.i64(place->stride)));
  values.bindDense(buffer,
                   host.address(program::ConstantsOp::create(host),
                                host.getI8Type(), offset),
                   dynamicSizes);
  return success();
}

LogicalResult Outliner::bindGlobal(memref::GetGlobalOp op) {
  auto global =
      symbols.lookupSymbolIn<memref::GlobalOp>(module, op.getNameAttr());
  bool isDense = op.getType().getLayout().isIdentity();
  return bindConstant(op, isDense ? global.getConstantInitValue() : nullptr,
                      op.getType(), {});
}

LogicalResult Outliner::outline(Operation *op) {
  for (Type type : op->getResultTypes())
    if (auto buffer = dyn_cast<MemRefType>(type);
        buffer && !isSupportedElement(buffer.getElementType()))
      return op->emitError("cannot generate code for elements of type ")
             << buffer.getElementType();
  if (llvm::any_of(op->getOperandTypes(), llvm::IsaPred<TensorType>))
    return op->emitError(
        "cannot generate code for tensors; run --dtensor-bufferize first");

  if (values.bindView(op) || addToMeasure(op))
    return success();
  auto pattern = patterns.find(op->getName().getTypeID());
  return pattern == patterns.end() ? outlineScalar(op) : pattern->second(op);
}

Operation *Outliner::keep(Operation *op) {
  IRMapping operands;
  for (Value operand : op->getOperands()) {
    if (operands.contains(operand))
      continue;
    Type type = operand.getType();
    operands.map(operand, isa<MemRefType>(type)
                              ? host.makeMemRef(values.getView(operand), type)
                              : host.createOrFold<arith::IndexCastOp>(
                                    type, values.getScalar(operand)));
  }
  return host.clone(*op, operands);
}

void Outliner::bindCoordinate(collective::CoordinateOp op) {
  Value &position = indexOperands[op.getAxisAttr()];
  if (!position)
    position = program::CoordinateOp::create(
        host, getEnclosingMesh(op).findAxis(op.getAxis()).value_or(0));
  values.bindScalar(op, position);
}

LogicalResult Outliner::outlineRelease(memref::DeallocOp op) {
  auto alloc = op.getMemref().getDefiningOp<memref::AllocOp>();
  if (op->getParentOp() != function ||
      (alloc ? resultBuffers.contains(alloc)
             : !isa<BlockArgument>(op.getMemref())))
    return op.emitError("a program can release only its arguments and regions");
  if (!isa<memref::DeallocOp>(op->getNextNode()))
    program::BeginStageOp::create(host, ++stage);
  return success();
}

LogicalResult Outliner::outlineCollective(collective::StartOpInterface start,
                                          Value isCalled) {
  if (!isDense(cast<MemRefType>(start.getInput().getType())) ||
      !isDense(start.getOutput().getType()))
    return start.emitError("a collective needs dense buffers");
  FailureOr<int64_t> bytes = bounds.getTypicalBytes(start);
  if (failed(bytes))
    return failure();
  manifest.addCollective(start, *bytes);
  ++collectives;
  Launch launch = describeByOperands(start, values);
  launch.kind = "collective";
  launch.details = {{"Ranks", {getGroupSize(start)}}, {"Buffer", {*bytes}}};
  launches.add(launch, isCalled);
  values.bindScalar(start.getFuture(), keep(start)->getResult(0));
  return success();
}

LogicalResult Outliner::outlineScalar(Operation *op) {
  if (failed(BodyTranslator::verify(op)) || failed(verifyHostAccess(op)))
    return failure();
  // Reuse equal index values, since loops merge only if their sizes are the
  // same SSA values.
  Value unshared, *shared = &unshared;
  if (op->getNumResults() == 1 && op->getResultTypes().front().isIndex() &&
      isa<arith::ArithDialect>(op->getDialect())) {
    if (auto constant = dyn_cast<arith::ConstantOp>(op))
      shared = &indexOperands[constant.getValue()];
    else if (op->getNumOperands() == 2)
      shared = &indices[{op->getName(), values.getScalar(op->getOperand(0)),
                         values.getScalar(op->getOperand(1))}];
  }
  if (*shared) {
    values.bindScalar(op->getResult(0), *shared);
    return success();
  }
  BodyTranslator translator(host, *this);
  translator.translate(op);
  for (Value result : op->getResults())
    values.bindScalar(result, *shared = translator.lookup(result));
  return success();
}
