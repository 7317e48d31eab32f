//===- GrowthAttrs.h - Results that add rows to an argument -----*- C++ -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_GROWTHATTRS_H
#define DTENSOR_DIALECT_DTENSOR_IR_GROWTHATTRS_H

#include "llvm/ADT/StringRef.h"

namespace mlir::dtensor::attr_names {

/// On a result: the index of an argument to which it adds rows along dimension
/// 0, as a key/value cache does. This only asks --dtensor-alias-results to
/// check whether the two can start at one address, so it may be wrong.
inline constexpr llvm::StringLiteral extends = "dtensor.extends";

} // namespace mlir::dtensor::attr_names

#endif // DTENSOR_DIALECT_DTENSOR_IR_GROWTHATTRS_H
