//===- Matmuls.cpp - Matmuls as calls into the runtime --------------------===//

#include "Codegen/LibraryOperands.h"
#include "Program/Patterns.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Runtime/GpuABI.h"

using namespace mlir;
using namespace mlir::dtensor;
using program::MatmulGroupOp;
using program::MatmulOp;

static_assert(offsetof(DTensorMatmul, gemm) == 0 &&
              offsetof(DTensorGroupedMatmul, gemm) == 0);

static Gemm getGemm(MatmulOp op) {
  auto getMatrices = [](Value pointer, ArrayRef<int64_t> known,
                        ValueRange dynamic) {
    auto strides = AbiBuilder::getSizes(known, dynamic);
    return Matrices{pointer, strides[0], strides[1], strides[2]};
  };
  auto sizes = AbiBuilder::getSizes(op.getStaticSizes(), op.getSizes());
  return {op.getInputType(),
          op.getResultType(),
          op.getAccumulate(),
          sizes[0],
          sizes[1],
          sizes[2],
          sizes[3],
          getMatrices(op.getA(), op.getStaticAStrides(), op.getAStrides()),
          getMatrices(op.getB(), op.getStaticBStrides(), op.getBStrides()),
          getMatrices(op.getC(), op.getStaticCStrides(), op.getCStrides())};
}

/// Writes a DTensorGemm at `offset` bytes from `memory`.
static void storeGemm(AbiBuilder &host, Value memory, const Gemm &gemm,
                      size_t offset) {
  auto set = [&](size_t field, const Size &size) {
    host.storeAt(memory, offset + field, host.i64(size));
  };
  auto setMatrices = [&](size_t field, const Matrices &matrices) {
    host.storeAt(memory, offset + field + offsetof(DTensorMatrices, data),
                 matrices.pointer);
    set(field + offsetof(DTensorMatrices, batchStride), matrices.batchStride);
    set(field + offsetof(DTensorMatrices, rowStride), matrices.rowStride);
    set(field + offsetof(DTensorMatrices, columnStride), matrices.columnStride);
  };
  set(offsetof(DTensorGemm, elementType),
      getAbiType(gemm.inputType).value_or(DTENSOR_F32));
  set(offsetof(DTensorGemm, accumulate), gemm.accumulate ? 1 : 0);
  set(offsetof(DTensorGemm, batch), gemm.batch);
  set(offsetof(DTensorGemm, m), gemm.m);
  set(offsetof(DTensorGemm, n), gemm.n);
  set(offsetof(DTensorGemm, k), gemm.k);
  setMatrices(offsetof(DTensorGemm, a), gemm.a);
  setMatrices(offsetof(DTensorGemm, b), gemm.b);
  setMatrices(offsetof(DTensorGemm, c), gemm.c);
}

static bool isAlone(MatmulOp op) {
  return !isa<MatmulGroupOp>(op->getParentOp());
}

static SmallVector<MatmulOp> getMembers(MatmulGroupOp group) {
  return llvm::to_vector(group.getOps<MatmulOp>());
}

//===----------------------------------------------------------------------===//
// CPU
//===----------------------------------------------------------------------===//

/// Returns the address of an array with a DTensorGemm for each of `ops`.
static FailureOr<Value> storeForCpu(AbiBuilder &host, ArrayRef<MatmulOp> ops) {
  Value memory = host.getArgumentArea(ops.size() * sizeof(DTensorGemm));
  size_t offset = 0;
  for (MatmulOp op : ops) {
    if (op.getBias() || op.getActivation() ||
        op.getResultType() != compute::getWideType(op.getInputType()))
      return op.emitOpError("cannot have an epilogue on the CPU");
    storeGemm(host, memory, getGemm(op), offset);
    offset += sizeof(DTensorGemm);
  }
  return memory;
}

static LogicalResult convertCpuMatmul(AbiBuilder &host, MatmulOp op) {
  FailureOr<Value> gemm = storeForCpu(host, op);
  if (succeeded(gemm))
    host.callRuntime("dtensorGemm", *gemm);
  return gemm;
}

static LogicalResult convertCpuGroup(AbiBuilder &host, MatmulGroupOp op) {
  SmallVector<MatmulOp> members = getMembers(op);
  FailureOr<Value> gemms = storeForCpu(host, members);
  if (succeeded(gemms))
    host.callRuntime("dtensorGemmGroup",
                     {*gemms, host.i64(std::ssize(members))});
  return gemms;
}

//===----------------------------------------------------------------------===//
// GPU
//===----------------------------------------------------------------------===//

/// Returns the address of an array with a DTensorMatmul for each of `ops`.
static Value storeForGpu(AbiBuilder &host, ArrayRef<MatmulOp> ops) {
  Value memory = host.getArgumentArea(ops.size() * sizeof(DTensorMatmul));
  size_t offset = 0;
  auto set = [&](size_t field, int64_t value) {
    host.storeAt(memory, offset + field, host.i64(value));
  };
  for (MatmulOp op : ops) {
    Gemm gemm = getGemm(op);
    storeGemm(host, memory, gemm, offset);
    set(offsetof(DTensorMatmul, resultType), *getAbiType(gemm.resultType));
    host.storeAt(memory, offset + offsetof(DTensorMatmul, bias),
                 op.getBias() ? op.getBias() : host.null());
    set(offsetof(DTensorMatmul, activation),
        llvm::StringSwitch<DTensorActivation>(op.getActivation().value_or(""))
            .Case("relu", DTENSOR_RELU)
            .Case("gelu", DTENSOR_GELU)
            .Default(DTENSOR_NO_ACTIVATION));
    set(offsetof(DTensorMatmul, hasSymbolicRows), gemm.m.getConstant() ? 0 : 1);
    offset += sizeof(DTensorMatmul);
  }
  return memory;
}

static void convertGpuMatmul(AbiBuilder &host, MatmulOp op) {
  host.callRuntime("dtensorMatmul", storeForGpu(host, op));
}

static void convertGpuGroup(AbiBuilder &host, MatmulGroupOp op) {
  SmallVector<MatmulOp> members = getMembers(op);
  host.callRuntime("dtensorMatmulGroup",
                   {storeForGpu(host, members), host.i64(std::ssize(members))});
}

/// The sizes of the groups are in a tensor, which only the device can read. So
/// the whole op is one call.
static LogicalResult convertGroupedMatmul(AbiBuilder &host,
                                          compute::GroupedMatmulOp op) {
  auto views = getDescribedViews(op, AbiBuilder::getView);
  if (failed(views))
    return failure();
  const View &a = (*views)[0], &b = (*views)[1], &bounds = (*views)[2],
             &c = (*views)[3];
  Value argument = host.getArgumentArea(sizeof(DTensorGroupedMatmul));
  auto set = [&](size_t field, const Size &value) {
    host.storeAt(argument, field, host.i64(value));
  };
  storeGemm(host, argument,
            {a.element, c.element, /*accumulate=*/false, bounds.sizes[0],
             a.sizes[0], b.sizes.back(), a.sizes[1], asMatrices(a),
             asMatrices(b), asMatrices(c)},
            0);
  set(offsetof(DTensorGroupedMatmul, resultType), *getAbiType(c.element));
  set(offsetof(DTensorGroupedMatmul, groupsRows),
      compute::groupsRows(op) ? 1 : 0);
  host.storeAt(argument, offsetof(DTensorGroupedMatmul, bounds),
               bounds.pointer);
  set(offsetof(DTensorGroupedMatmul, boundsStride), bounds.strides[0]);
  set(offsetof(DTensorGroupedMatmul, checkSite),
      host.manifest.addSite(op.getLoc(), badBoundsMessage));
  host.callRuntime("dtensorGroupedMatmul", argument);
  return success();
}

void dtensor::addMatmulPatterns(ProgramPatterns &patterns, bool isForGpu) {
  if (isForGpu) {
    patterns.add(convertGpuMatmul, isAlone);
    patterns.add(convertGpuGroup);
    patterns.add(convertGroupedMatmul);
  } else {
    patterns.add(convertCpuMatmul, isAlone);
    patterns.add(convertCpuGroup);
  }
}
