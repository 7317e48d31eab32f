//===- HostBuilder.cpp - The host code of an outlined program -------------===//

#include "Outline/HostBuilder.h"

#include "Program/Symbols.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"

using namespace mlir;
using namespace mlir::dtensor;

HostBuilder::HostBuilder(func::FuncOp planned)
    : CodeBuilder(planned.getLoc(), planned.getContext()) {
  setInsertionPointToEnd(planned->getBlock());
  function =
      func::FuncOp::create(*this, entryPointName, getFunctionType({}, {}));
  for (StringRef name : {attr_names::mesh, attr_names::perRank,
                         collective::attr_names::scheduled})
    if (Attribute value = planned->getAttr(name))
      function->setAttr(name, value);
  setInsertionPointToEnd(function.addEntryBlock());
  setInsertionPoint(func::ReturnOp::create(*this));
}

Value HostBuilder::getSite(Operation *check, StringRef message) {
  Value &site = sites[check];
  if (!site) {
    // The check may be used again outside the branch that the host is in.
    Operation *outermost = getInsertionBlock()->getParentOp();
    OpBuilder builder(outermost == function
                          ? &*getInsertionPoint()
                          : function.front().findAncestorOpInBlock(*outermost));
    site = program::SiteOp::create(builder, check->getLoc(), message);
  }
  return site;
}

std::pair<Values, SmallVector<int64_t>>
HostBuilder::split(ArrayRef<Size> sizes) {
  Values dynamic;
  SmallVector<int64_t> known;
  for (const Size &size : sizes) {
    known.push_back(size.getConstant().value_or(ShapedType::kDynamic));
    if (ShapedType::isDynamic(known.back()))
      dynamic.push_back(i64(size));
  }
  return {dynamic, known};
}

Value HostBuilder::makeMemRef(const View &view, Type type) {
  auto [sizes, knownSizes] = split(view.sizes);
  auto [strides, knownStrides] = split(view.strides);
  return program::ViewOp::create(*this, type, view.pointer, sizes, knownSizes,
                                 strides, knownStrides);
}

program::MatmulOp HostBuilder::matmul(const Gemm &gemm, Value bias,
                                      Activation activation) {
  auto splitStrides = [&](const Matrices &matrices) {
    return split(
        {matrices.batchStride, matrices.rowStride, matrices.columnStride});
  };
  auto [sizes, knownSizes] = split({gemm.batch, gemm.m, gemm.n, gemm.k});
  auto [a, knownA] = splitStrides(gemm.a);
  auto [b, knownB] = splitStrides(gemm.b);
  auto [c, knownC] = splitStrides(gemm.c);
  StringAttr name;
  if (activation != Activation::None)
    name = getStringAttr(activation == Activation::Relu ? "relu" : "gelu");
  return program::MatmulOp::create(*this, sizes, knownSizes, gemm.a.pointer, a,
                                   knownA, gemm.b.pointer, b, knownB,
                                   gemm.c.pointer, c, knownC, gemm.accumulate,
                                   bias, name, gemm.inputType, gemm.resultType);
}

void HostBuilder::group(ArrayRef<program::MatmulOp> matmuls) {
  if (matmuls.size() < 2)
    return;
  Block &body =
      program::MatmulGroupOp::create(*this).getRegion().emplaceBlock();
  for (program::MatmulOp member : matmuls)
    member->moveBefore(&body, body.end());
}

void HostBuilder::recordFailureIf(CodeBuilder &builder, Value hasFailed,
                                  Operation *check, StringRef message) {
  Value site = getSite(check, message);
  Value failedSite = program::FailedSiteOp::create(*this);
  builder.when(hasFailed, [&] {
    // Several threads may fail at once, and the first must win.
    LLVM::AtomicCmpXchgOp::create(builder, failedSite, builder.i64(-1), site,
                                  LLVM::AtomicOrdering::monotonic,
                                  LLVM::AtomicOrdering::monotonic);
  });
}

void HostBuilder::forEach(ArrayRef<Loop> loops, const Position &start,
                          function_ref<void(const Position &)> body) {
  emitLoops(*this, loops, start, {}, [&](const Position &position, ValueRange) {
    body(position);
    return Values();
  });
}
