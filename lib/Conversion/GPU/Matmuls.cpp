//===- Matmuls.cpp - Matmuls as calls into the runtime --------------------===//

#include "GPU/Matmuls.h"

#include "dtensor/Runtime/GpuABI.h"

using namespace mlir;
using namespace mlir::dtensor;

static_assert(offsetof(DTensorMatmul, gemm) == 0 &&
              offsetof(DTensorGroupedMatmul, gemm) == 0);

static DTensorActivation getAbiActivation(Activation activation) {
  switch (activation) {
  case Activation::None:
    return DTENSOR_NO_ACTIVATION;
  case Activation::Relu:
    return DTENSOR_RELU;
  case Activation::Gelu:
    return DTENSOR_GELU;
  }
  llvm_unreachable("unknown activation");
}

MatmulEmitter::MatmulEmitter(HostBuilder &host, Manifest &manifest)
    : host(host), manifest(manifest),
      argument(host.allocate(
          std::max(sizeof(DTensorMatmul), sizeof(DTensorGroupedMatmul)))) {}

void MatmulEmitter::set(size_t field, const Size &value) {
  host.storeAt(argument, field, host.i64(value));
}

void MatmulEmitter::call(StringRef callee) {
  host.call(callee,
            {host.loadPointer(offsetof(DTensorFrame, runtime)), argument});
}

void MatmulEmitter::emit(const Gemm &gemm, Value bias, Activation activation) {
  storeGemm(host, argument, gemm);
  set(offsetof(DTensorMatmul, resultType), *getAbiType(gemm.resultType));
  host.storeAt(argument, offsetof(DTensorMatmul, bias),
               bias ? bias : host.null());
  set(offsetof(DTensorMatmul, activation), getAbiActivation(activation));
  set(offsetof(DTensorMatmul, hasSymbolicRows), gemm.m.getConstant() ? 0 : 1);
  call("dtensorMatmul");
}

void MatmulEmitter::emit(compute::GroupedMatmulOp op, ArrayRef<View> views) {
  const View &a = views[0], &b = views[1], &bounds = views[2], &c = views[3];
  storeGemm(host, argument,
            {a.element, c.element, /*accumulate=*/false, bounds.sizes[0],
             a.sizes[0], b.sizes.back(), a.sizes[1], asMatrices(a),
             asMatrices(b), asMatrices(c)});
  set(offsetof(DTensorGroupedMatmul, resultType), *getAbiType(c.element));
  set(offsetof(DTensorGroupedMatmul, groupsRows),
      compute::groupsRows(op) ? 1 : 0);
  host.storeAt(argument, offsetof(DTensorGroupedMatmul, bounds),
               bounds.pointer);
  set(offsetof(DTensorGroupedMatmul, boundsStride), bounds.strides[0]);
  set(offsetof(DTensorGroupedMatmul, checkSite),
      manifest.addSite(op.getLoc(), badBoundsMessage));
  call("dtensorGroupedMatmul");
}
