//===- DTensor.h - The dtensor dialect --------------------------*- C++ -*-===//
//
// The dialect's attributes and ops, and helpers for its three kinds of tensor:
//
//   unplaced      tensor<4x8xf32>                        global, no layout yet
//   placed        tensor<4x8xf32, #dtensor.layout<...>>  global, with a layout
//   local shard   tensor<4x4xf32, #dtensor.piece<...>>   one rank's part
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_DTENSOR_H
#define DTENSOR_DIALECT_DTENSOR_IR_DTENSOR_H

#include "dtensor/Sharding/Layout.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TensorEncoding.h"
#include "mlir/Interfaces/ControlFlowInterfaces.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dtensor/Dialect/DTensor/IR/DTensorDialect.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dtensor/Dialect/DTensor/IR/DTensorAttrs.h.inc"

namespace mlir::dtensor {

/// The names of the attributes on functions and on their arguments and results.
/// The dialect's description in DTensorBase.td says what each means.
namespace attr_names {
inline constexpr StringLiteral mesh = "dtensor.mesh";
inline constexpr StringLiteral strict = "dtensor.strict";
inline constexpr StringLiteral perRank = "dtensor.per_rank";
inline constexpr StringLiteral costModel = "dtensor.cost_model";
inline constexpr StringLiteral gpu = "dtensor.gpu";
inline constexpr StringLiteral noPeers = "dtensor.no_peers";
inline constexpr StringLiteral name = "dtensor.name";
inline constexpr StringLiteral parameter = "dtensor.parameter";
inline constexpr StringLiteral kept = "dtensor.kept";
inline constexpr StringLiteral layout = "dtensor.layout";
inline constexpr StringLiteral distributed = "dtensor.distributed";
inline constexpr StringLiteral range = "dtensor.range";
inline constexpr StringLiteral writes = "dtensor.writes";
inline constexpr StringLiteral global = "dtensor.global";
inline constexpr StringLiteral backward = "dtensor.backward";
inline constexpr StringLiteral tangentOf = "dtensor.tangent_of";
inline constexpr StringLiteral gradientOf = "dtensor.gradient_of";
inline constexpr StringLiteral absent = "dtensor.absent";
inline constexpr StringLiteral primal = "dtensor.primal";
inline constexpr StringLiteral saved = "dtensor.saved";
inline constexpr StringLiteral state = "dtensor.state";
inline constexpr StringLiteral typical = "dtensor.typical";
inline constexpr StringLiteral shape = "dtensor.shape";
inline constexpr StringLiteral minima = "dtensor.minima";
} // namespace attr_names

/// The value of an attribute that holds the index of an argument or a result,
/// such as `dtensor.writes`. Nothing if `attr` is null or is not such an index.
std::optional<unsigned> getIndex(Attribute attr);

/// How many symbolic sizes `function` takes. They are its last arguments.
unsigned getNumSizes(Operation *function);

bool isUnplaced(Type type);
bool isPlaced(Type type);
bool isLocalShard(Type type);
inline bool isGlobal(Type type) { return isUnplaced(type) || isPlaced(type); }

/// The layout of a placed tensor or of a local shard; null for any other type.
LayoutAttr getLayoutAttr(Type type);
/// The layout of `type`, which must be a placed tensor or a local shard.
Layout getLayout(Type type);

/// The global tensor `type`, with the canonical form of `layout` as its
/// encoding.
RankedTensorType getPlacedType(Type type, MeshAttr mesh, const Layout &layout);
/// The tensor `type` without its encoding.
RankedTensorType getPlainType(Type type);
/// The type of a local shard of `placed`, or null if `placed` is not a placed
/// tensor.
RankedTensorType getShardType(Type placed);

/// The mesh of the function that is or contains `op`, or null.
MeshAttr getEnclosingMesh(Operation *op);

/// For messages: "shard(0)", or "[shard(0), replicate]" on several axes.
std::string toString(ArrayRef<Placement> placements);

/// Explains why a tensor of this shape and element type cannot have
/// `placements`, as in "it has 2 dimensions (16x8)". Returns nothing if it can.
/// Negative dimensions count from the last.
std::optional<std::string> explainMisfit(ArrayRef<Placement> placements,
                                         ArrayRef<int64_t> shape,
                                         Type elementType);

} // namespace mlir::dtensor

#define GET_OP_CLASSES
#include "dtensor/Dialect/DTensor/IR/DTensorOps.h.inc"

#endif // DTENSOR_DIALECT_DTENSOR_IR_DTENSOR_H
