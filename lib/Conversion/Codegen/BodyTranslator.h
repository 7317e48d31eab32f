//===- BodyTranslator.h - Scalar code, on one or many lanes -----*- C++ -*-===//
//
// Translates the scalar ops of a linalg body for both targets. One translation
// can run several iterations at once, one in each vector lane. Values that are
// the same in all lanes stay scalars.
//
// The result has no divergent branch and cannot trap: both sides of an scf.if
// run, a load out of bounds gives zero, and an integer division by zero gives
// an unspecified value.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_BODYTRANSLATOR_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_BODYTRANSLATOR_H

#include "Codegen/Views.h"

namespace mlir::scf {
class IfOp;
} // namespace mlir::scf

namespace mlir::dtensor {

/// What the code of a kernel needs from the emitter of the host program.
class KernelContext {
public:
  virtual ~KernelContext() = default;
  virtual const HostValues &getHostValues() const = 0;
  /// Emits code that reports `message` for `op` if the i1 `hasFailed` is true.
  virtual void reportIf(CodeBuilder &builder, Value hasFailed, Operation *op,
                        StringRef message) = 0;
};

/// Whether a program can hold scalars of `type`.
bool isSupportedElement(Type type);

class BodyTranslator {
public:
  /// Fails with a message unless `translate` accepts `op`.
  static LogicalResult verify(Operation *op);
  static LogicalResult verify(Block &body);

  /// Lanes outside `mask`, which may be null, have no effect.
  BodyTranslator(CodeBuilder &builder, KernelContext &context,
                 int64_t lanes = 1, Value mask = {})
      : builder(builder), context(context), lanes(lanes), mask(mask) {}

  void bind(Value original, Value translated) { values[original] = translated; }
  /// Binds `original` to an index whose value in each lane is
  /// `first + step * lane`.
  void bindIndex(Value original, Value first, const Size &step);
  Value lookup(Value original) const;

  void translate(Operation *op);
  /// Translates the ops of `block` whose results are not bound yet, and returns
  /// the values that it yields.
  Values translate(Block &block);

private:
  void translateArithmetic(Operation *op);
  void translateBranch(scf::IfOp op);
  /// `op` is a `memref.load` or a `tensor.extract`.
  void translateLoad(Operation *op);
  void trackConsecutive(Operation *op);
  Value integerPower(Value base, Value exponent);
  /// Broadcasts the scalars among `operands` if any is a vector.
  Values unify(ValueRange operands);
  /// `condition` in the active lanes, and false in the others.
  Value masked(Value condition);

  CodeBuilder &builder;
  KernelContext &context;
  int64_t lanes;
  Value mask;
  DenseMap<Value, Value> values;
  /// For each index vector that counts up by one, the value of its first lane.
  DenseMap<Value, Value> firstLanes;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_BODYTRANSLATOR_H
