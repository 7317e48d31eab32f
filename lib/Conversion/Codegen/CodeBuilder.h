//===- CodeBuilder.h - Addresses, loops and elements ------------*- C++ -*-===//
//
// The builder for all generated code, on the host and in kernels. Buffers are
// bare pointers, all index arithmetic is i64, and a value is a scalar or a
// vector with one lane for each iteration of a loop.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_CODEBUILDER_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_CODEBUILDER_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Builders.h"

namespace mlir::dtensor {

/// An extent or a stride: a constant times some runtime values. Keeping the
/// factors separate lets `n * 8 == 8 * n` be decided at compile time, so that
/// loops with dynamic extents can be merged.
class Size {
public:
  Size(int64_t constant = 0) : scale(constant) {}
  explicit Size(Value value);

  std::optional<int64_t> getConstant() const;
  /// The absolute value, with a typical extent in place of each dynamic factor.
  double estimate() const;

  Size operator*(const Size &other) const;
  bool operator==(const Size &other) const;

private:
  friend class CodeBuilder;

  int64_t scale;
  SmallVector<Value, 1> factors;
};

using Values = SmallVector<Value, 4>;

class CodeBuilder : public ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;
  virtual ~CodeBuilder() = default;

  Type getPointerType() { return LLVM::LLVMPointerType::get(getContext()); }
  /// `element`, or a vector of it if `like` is a vector.
  static Type withLanesOf(Value like, Type element);

  Value i32(int64_t value) { return integer(getI32Type(), value); }
  Value i64(int64_t value) { return integer(getI64Type(), value); }
  Value i64(const Size &size);
  /// Builds a constant. If `type` is a vector type, it is a splat.
  Value integer(Type type, int64_t value);
  Value real(Type type, double value);
  Value zero(Type type);
  /// Builds the constant `scalar` in its register type; see `getRegisterType`.
  Value constant(TypedAttr scalar);
  /// Builds the vector [0, 1, ..., lanes - 1].
  Value iota(Type element, int64_t lanes);
  /// Splats `value` over `lanes`, unless it is a vector already or `lanes` is
  /// 1.
  Value broadcast(Value value, int64_t lanes);

  Value add(Value a, Value b) { return createOrFold<arith::AddIOp>(a, b); }
  Value sub(Value a, Value b) { return createOrFold<arith::SubIOp>(a, b); }
  Value mul(Value a, Value b) { return createOrFold<arith::MulIOp>(a, b); }
  Value div(Value a, Value b) { return createOrFold<arith::DivUIOp>(a, b); }
  Value rem(Value a, Value b) { return createOrFold<arith::RemUIOp>(a, b); }
  Value ceilDiv(Value a, Value b) { return div(add(a, sub(b, i64(1))), b); }
  Value min(Value a, Value b) { return createOrFold<arith::MinSIOp>(a, b); }
  Value max(Value a, Value b) { return createOrFold<arith::MaxSIOp>(a, b); }
  Value shiftLeft(Value a, Value b) {
    return createOrFold<arith::ShLIOp>(a, b);
  }
  /// Builds the least n for which 2^n >= `count`. Both are i64.
  Value log2Ceil(Value count);
  Value both(Value a, Value b) { return createOrFold<arith::AndIOp>(a, b); }
  Value either(Value a, Value b) { return createOrFold<arith::OrIOp>(a, b); }
  Value negate(Value condition);
  Value select(Value condition, Value a, Value b) {
    return createOrFold<arith::SelectOp>(condition, a, b);
  }
  Value equal(Value a, Value b) {
    return createOrFold<arith::CmpIOp>(arith::CmpIPredicate::eq, a, b);
  }
  Value less(Value a, Value b) {
    return createOrFold<arith::CmpIOp>(arith::CmpIPredicate::slt, a, b);
  }
  /// Whether 0 <= index < size.
  Value inRange(Value index, Value size) {
    return createOrFold<arith::CmpIOp>(arith::CmpIPredicate::ult, index, size);
  }

  /// Builds an scf.for with `state` as its iter_args. If the loop runs exactly
  /// once, builds just the body.
  Values loop(Value begin, Value end, Value step, ValueRange state,
              function_ref<Values(Value index, ValueRange state)> body);
  /// Builds a loop with a step of 1 and no iter_args.
  void loop(Value begin, Value end, function_ref<void(Value index)> body);
  /// Runs `body` if `condition` holds, with no branch if that is a constant.
  void when(Value condition, function_ref<void()> body);
  /// Like the above, but returns the values of `body`, or `otherwise` if it
  /// does not run.
  Values when(Value condition, ValueRange otherwise,
              function_ref<Values()> body);

  /// The types that stand for `element` in registers and in memory. An index is
  /// an i64 in both. An f16 or a bf16 is an f32 in registers and an i16 in
  /// memory. A boolean is an i8 in memory.
  static Type getRegisterType(Type element);
  static Type getStorageType(Type element);
  Value fromStorage(Value stored, Type element);
  Value toStorage(Value value, Type element);
  /// If `element` is bf16 or f16, rounds the f32 `value` to the nearest such
  /// number. The result is still an f32.
  virtual Value roundTo(Value value, Type element);

  /// The address of `base[offset]`, or a vector of them.
  Value address(Value base, Type element, Value offset);
  /// Loads `lanes` elements, from a vector of addresses or consecutively from
  /// one. Lanes outside `mask`, which may be null, are not read and give zero.
  virtual Value load(Value address, Type element, int64_t lanes = 1,
                     Value mask = {});
  virtual void store(Value value, Value address, Type element, Value mask = {});
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_CODEBUILDER_H
