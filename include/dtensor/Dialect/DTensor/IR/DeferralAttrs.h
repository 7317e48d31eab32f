//===- DeferralAttrs.h - Results that are computed on demand ----*- C++ -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_DEFERRALATTRS_H
#define DTENSOR_DIALECT_DTENSOR_IR_DEFERRALATTRS_H

#include "llvm/ADT/StringRef.h"

namespace mlir::dtensor::attr_names {

/// On a result of a joint graph: the caller can do without it until it asks,
/// and passes no gradient for it if the compiler takes up the offer.
inline constexpr llvm::StringLiteral deferrable = "dtensor.deferrable";

/// On a result: the forward leaves it to the entry "deferred", and returns an
/// empty tensor that has one more dimension, of size 0. On an argument or a
/// saved value of the forward: that entry reads it.
inline constexpr llvm::StringLiteral deferred = "dtensor.deferred";

} // namespace mlir::dtensor::attr_names

#endif // DTENSOR_DIALECT_DTENSOR_IR_DEFERRALATTRS_H
