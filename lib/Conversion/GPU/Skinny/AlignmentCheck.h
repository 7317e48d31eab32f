//===- AlignmentCheck.h - When a skinny kernel loads vectors ----*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_ALIGNMENTCHECK_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_ALIGNMENTCHECK_H

#include "GPU/Skinny/ElementBuilder.h"
#include "dtensor/Support/ElementBytes.h"

namespace mlir::dtensor {

/// Collects what the host must check before it launches the fast variant.
class AlignmentCheck {
public:
  explicit AlignmentCheck(CodeBuilder &host)
      : host(&host), remainders(host.i64(0)) {}

  void requireMultiple(const Size &size, int64_t of) {
    isPossible &= size.getConstant().value_or(0) % of == 0;
    remainders = host->either(remainders,
                              host->both(host->i64(size), host->i64(of - 1)));
  }

  void requireNonZero(const Size &size) {
    isPossible &= size != 0;
    remainders = host->select(host->equal(host->i64(size), host->i64(0)),
                              host->i64(1), remainders);
  }

  /// Returns false, and requires nothing, if there can be no such vectors.
  bool requireVectors(const View &view, ArrayRef<AffineExpr> indices,
                      unsigned dim, int64_t count) {
    auto multiples = getMultiplesForVectors(view, indices, dim, count);
    if (!multiples)
      return false;
    for (const Size &size : *multiples)
      requireMultiple(size, count);
    requireMultiple(
        Size(LLVM::PtrToIntOp::create(*host, host->getI64Type(), view.pointer)),
        std::min(count * getElementBytes(view.element), vectorBytes));
    return true;
  }

  Value holds() const { return host->equal(remainders, host->i64(0)); }
  bool isPossible = true;

private:
  CodeBuilder *host;
  Value remainders;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_ALIGNMENTCHECK_H
