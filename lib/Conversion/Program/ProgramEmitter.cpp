//===- ProgramEmitter.cpp - From a planned function to a program ----------===//

#include "Program/ProgramEmitter.h"

#include "Codegen/RowKernels.h"
#include "Outline/LaunchWork.h"
#include "Program/Nccl.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "dtensor/Dialect/Utils/ShardBuilder.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::dtensor;

FailureOr<func::FuncOp> dtensor::findProgram(ModuleOp module) {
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

ProgramEmitter::ProgramEmitter(func::FuncOp function, StringRef target,
                               StringRef chip)
    : module(function->getParentOfType<ModuleOp>()), manifest(target, chip),
      host(module, function.getLoc(), manifest), launches(host),
      function(function), values(host), shapes(function),
      bounds(function, shapes) {}

LogicalResult ProgramEmitter::run() {
  if (failed(manifest.describe(function)))
    return failure();
  normalizeLinalgOps(function);

  int64_t position = function.getNumArguments() - getNumSizes(function);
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
    if (failed(emit(&op)))
      return failure();
  }
  if (failed(flushFills()))
    return failure();
  launches.emitRemarks(function);
  host.finish();
  if (!measures.sizes.empty()) {
    measureExtents();
    emitMeasure(module, measures);
  }

  for (Operation &op : llvm::make_early_inc_range(module))
    if (isa<func::FuncOp, memref::GlobalOp>(op))
      op.erase();
  manifest.set("constant_bytes", constants.size());
  if (!constants.empty())
    host.exportBytes("dtensor_constants", constants);
  host.exportBytes("dtensor_manifest", manifest.str() + '\0');
  return success();
}

LogicalResult ProgramEmitter::bindArguments() {
  measures.sizes = shapes.getArguments();
  for (auto [index, size] : llvm::enumerate(measures.sizes)) {
    values.bindScalar(size, host.symbolicSize(index));
    launches.assume(values.getScalar(size),
                    shapes.getDeclared()[index].typical);
  }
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
      if (failed(emit(&op)))
        return failure();
    values.bindDense(argument,
                     host.loadPointer(offsetof(DTensorFrame, buffers), index),
                     dynamicSizes);
  }
  return success();
}

void ProgramEmitter::measureExtents() {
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

bool ProgramEmitter::isMeasurable(Value index) {
  return !measures.sizes.empty() && index.getType().isIndex() &&
         Shapes::dependsOnlyOnSizes(shapes.lift(index));
}

/// If `op` asserts a condition on the sizes alone, moves it to
/// `dtensor_measure`, which rejects bad sizes before anything runs.
bool ProgramEmitter::addToMeasure(Operation *op) {
  auto check = dyn_cast<cf::AssertOp>(op);
  if (!check || measures.sizes.empty())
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

LogicalResult ProgramEmitter::bindAllocation(memref::AllocOp alloc) {
  MemRefType type = alloc.getType();
  Value pointer;
  if (auto it = resultBuffers.find(alloc); it != resultBuffers.end()) {
    pointer = host.loadPointer(offsetof(DTensorFrame, buffers), it->second);
  } else if (!std::exchange(hasWorkspace, true) && type.getRank() == 1 &&
             type.getElementType().isInteger(8) &&
             (type.hasStaticShape() || isMeasurable(alloc.getOperand(0)))) {
    manifest.set("workspace_bytes", shapes.evaluate(shapes.getSize(alloc, 0),
                                                    Sizes::Sample::Typical));
    OpBuilder builder(alloc);
    measures.workspaceBytes = getValueOrCreateConstantIndexOp(
        builder, alloc.getLoc(), alloc.getMixedSizes().front());
    pointer = host.loadPointer(offsetof(DTensorFrame, workspace));
  }
  if (!pointer || !type.getLayout().isIdentity())
    return alloc.emitError(
        "a program allocates no memory; run --dtensor-plan-memory first");
  values.bindDense(alloc, pointer, alloc.getDynamicSizes());
  return success();
}

LogicalResult ProgramEmitter::bindConstant(memref::GetGlobalOp op) {
  auto global =
      symbols.lookupSymbolIn<memref::GlobalOp>(module, op.getNameAttr());
  Attribute contents = global.getConstantInitValue();
  MemRefType type = op.getType();
  int64_t elementBytes = getElementBytes(type.getElementType());
  size_t offset = llvm::alignTo(constants.size(), DTENSOR_WORKSPACE_ALIGNMENT);
  constants.resize(offset);
  auto append = [&](const APInt &bits) {
    for (int64_t byte : llvm::seq(elementBytes))
      constants.push_back(static_cast<char>(bits.getZExtValue() >> (8 * byte)));
  };
  if (auto integers = dyn_cast_or_null<DenseIntElementsAttr>(contents)) {
    llvm::for_each(integers, append);
  } else if (auto reals = dyn_cast_or_null<DenseFPElementsAttr>(contents)) {
    for (const APFloat &real : reals)
      append(real.bitcastToAPInt());
  } else if (auto resource =
                 dyn_cast_or_null<DenseResourceElementsAttr>(contents)) {
    llvm::append_range(constants, resource.getData());
  }
  if (constants.size() - offset !=
          static_cast<size_t>(type.getNumElements() * elementBytes) ||
      !type.getLayout().isIdentity())
    return op.emitError("this constant has no dense data that fits ") << type;
  values.bindDense(
      op,
      host.address(host.loadPointer(offsetof(DTensorFrame, constants)),
                   host.getI8Type(), host.i64(static_cast<int64_t>(offset))),
      {});
  return success();
}

LogicalResult ProgramEmitter::emit(Operation *op) {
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
  if (auto alloc = dyn_cast<memref::AllocOp>(op))
    return bindAllocation(alloc);
  if (auto constant = dyn_cast<memref::GetGlobalOp>(op))
    return bindConstant(constant);
  if (auto coordinate = dyn_cast<collective::CoordinateOp>(op)) {
    Value &position = indexOperands[coordinate.getAxisAttr()];
    if (!position)
      position = host.coordinate(
          getEnclosingMesh(op).findAxis(coordinate.getAxis()).value_or(0));
    values.bindScalar(coordinate, position);
    return success();
  }
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return op->hasAttr(inPlaceAttrName) ? emitCopyIfApart(generic)
                                        : emitGeneric(generic);
  if (auto release = dyn_cast<memref::DeallocOp>(op))
    return emitRelease(release);

  if (!isMemoryEffectFree(op) && failed(flushFills()))
    return failure();
  if (std::optional<LogicalResult> emitted = emitOwnCode(op))
    return *emitted;
  if (auto start = dyn_cast<collective::StartOpInterface>(op))
    return emitCollective(start);
  if (auto fallback = dyn_cast<compute::FallbackOp>(op))
    return emitFallback(fallback);
  if (auto wait = dyn_cast<collective::WaitOp>(op)) {
    emitWait(wait);
    return success();
  }
  if (isa<compute::TopKOp, compute::ScanOp, compute::ScatterOp>(op)) {
    SmallVector<Loop> loops = getRowLoops(op, values);
    if (countIterations(loops) != 0)
      emitRowByRow(op, loops,
                   [&](CodeBuilder &builder, const Position &position) {
                     emitRow(builder, *this, op, position);
                   });
    return success();
  }
  if (isa<compute::ComputeDialect>(op->getDialect()))
    return emitLibraryOp(op);
  return emitScalar(op);
}

LogicalResult ProgramEmitter::emitRelease(memref::DeallocOp op) {
  if (!isa<BlockArgument>(op.getMemref()))
    return op.emitError("a program can release only its arguments");
  // Finish pending fills first, since the caller may read a filled result as
  // soon as the stage begins.
  if (failed(flushFills()))
    return failure();
  if (!isa<memref::DeallocOp>(op->getNextNode()))
    host.call(
        "dtensorBeginStage",
        {host.loadPointer(offsetof(DTensorFrame, runtime)), host.i64(++stage)});
  return success();
}

LogicalResult ProgramEmitter::emitCopyIfApart(linalg::GenericOp copy) {
  if (failed(flushFills()))
    return failure();
  Value from = values.getView(copy->getOperands().front()).pointer;
  Value to = values.getView(copy->getOperands().back()).pointer;
  LogicalResult result = success();
  host.onlyIf(LLVM::ICmpOp::create(host, LLVM::ICmpPredicate::ne, from, to),
              [&] { result = emitGeneric(copy); });
  return result;
}

LogicalResult ProgramEmitter::emitScalar(Operation *op) {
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

LogicalResult ProgramEmitter::flushFills() {
  Location loc = host.getLoc();
  for (linalg::GenericOp fill : std::exchange(pendingFills, {})) {
    host.setLoc(fill.getLoc());
    FailureOr<LoopNest> nest = LoopNest::get(fill, values, host);
    if (failed(nest))
      return failure();
    if (!nest->isEmpty())
      emitNest(*nest);
  }
  host.setLoc(loc);
  return success();
}

Value ProgramEmitter::peekFill(linalg::GenericOp op, size_t output) {
  OpOperand *init = op.getDpsInitOperand(static_cast<int64_t>(output));
  if (pendingFills.empty() ||
      pendingFills.back().getOutputs().front() != init->get())
    return nullptr;
  // An elementwise op may also read its output as an input, so its fill must
  // stay.
  if (op.getNumReductionLoops() == 0)
    return nullptr;
  AffineMap map = op.getMatchingIndexingMap(init);
  if (!map.dropZeroResults().isProjectedPermutation())
    return nullptr;
  for (auto [expr, size] : llvm::zip_equal(map.getResults(), op.getShape(init)))
    if (!isa<AffineDimExpr>(expr) && size != 1)
      return nullptr;
  return values.getScalar(getFillValue(pendingFills.back()));
}

LogicalResult ProgramEmitter::emitGeneric(linalg::GenericOp op) {
  if (getFillValue(op)) {
    pendingFills.push_back(op);
    return success();
  }
  for (Operation &nested : *op.getBody())
    if (failed(BodyTranslator::verify(&nested)))
      return failure();
  FailureOr<LoopNest> nest = LoopNest::get(op, values, host);
  if (failed(nest))
    return failure();
  if (nest->isEmpty())
    return success();

  std::optional<Matmul> matmul;
  if (isMultiplyAdd(op) &&
      llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
        return map.dropZeroResults().isProjectedPermutation();
      }))
    matmul = Matmul::match(*nest);

  if (matmul) {
    Value fill = peekFill(op, 0);
    if (fill && matchPattern(fill, m_AnyZeroFloat()) && matmul->reducesAtOnce &&
        (matmul->gemm.k.getConstant() || handlesEmptyReduction())) {
      matmul->gemm.accumulate = false;
      pendingFills.pop_back();
    }
  } else {
    for (size_t index : llvm::reverse(llvm::seq(nest->numOutputs))) {
      Value fill = peekFill(op, index);
      if (fill && nest->accesses[index].isAccumulator) {
        nest->accesses[index].initial = fill;
        pendingFills.pop_back();
      }
    }
  }

  if (failed(flushFills()))
    return failure();
  if (matmul)
    emitMatmul(*matmul);
  else
    emitNest(*nest);
  return success();
}

void ProgramEmitter::emitMatmul(const Matmul &matmul) {
  constexpr size_t numMatrices = 3;
  host.forEach(
      matmul.outerLoops, Position(numMatrices, host.i64(0)),
      [&](const Position &position) { emitGemm(matmul.at(host, position)); });
}

LogicalResult
ProgramEmitter::emitOneByOne(ArrayRef<linalg::GenericOp> generics) {
  for (linalg::GenericOp generic : generics) {
    host.setLoc(generic.getLoc());
    if (failed(emitGeneric(generic)))
      return failure();
  }
  return flushFills();
}

LogicalResult
ProgramEmitter::emitCollective(collective::StartOpInterface start) {
  if (!isDense(cast<MemRefType>(start.getInput().getType())) ||
      !isDense(start.getOutput().getType()))
    return start.emitError("a collective needs dense buffers");
  FailureOr<int64_t> bytes = bounds.getTypicalBytes(start);
  if (failed(bytes))
    return failure();
  manifest.addCollective(start, *bytes);
  Launch launch = describeByOperands(start, values);
  launch.kind = "collective";
  launch.details = {{"Ranks", {getGroupSize(start)}}, {"Buffer", {*bytes}}};
  launches.add(launch);
  return emitStart(start, [&](Value stream) {
    return emitNcclCall(host, manifest, values, start, stream);
  });
}

LogicalResult ProgramEmitter::emitFallback(compute::FallbackOp op) {
  Value buffers = host.allocate(op->getNumOperands() * sizeof(DTensorBuffer));
  for (auto [index, operand] : llvm::enumerate(op->getOperands())) {
    const View &view = values.getView(operand);
    std::optional<DTensorElementType> type = getAbiType(view.element);
    if (!type || !isDense(cast<MemRefType>(operand.getType())))
      return op.emitError("cannot pass ")
             << operand.getType() << " to a fallback";
    auto shape = llvm::map_to_vector(
        view.sizes, [&](const Size &size) { return host.i64(size); });
    size_t base = index * sizeof(DTensorBuffer);
    host.storeAt(buffers, base + offsetof(DTensorBuffer, data), view.pointer);
    host.storeAt(buffers, base + offsetof(DTensorBuffer, elementType),
                 host.i64(*type));
    host.storeAt(buffers, base + offsetof(DTensorBuffer, rank),
                 host.i64(std::ssize(shape)));
    host.storeAt(buffers, base + offsetof(DTensorBuffer, shape),
                 host.spill(shape));
  }
  manifest.addFallback(op.getCallee());
  Launch launch = describeByOperands(op, values);
  launch.name = op.getCallee();
  launches.add(launch);
  host.call("dtensorFallback",
            {host.loadPointer(offsetof(DTensorFrame, runtime)),
             host.i64(op.getIdAttr().getInt()), buffers,
             host.i64(op->getNumOperands())});
  return success();
}
