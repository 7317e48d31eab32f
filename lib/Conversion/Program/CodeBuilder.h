//===- CodeBuilder.h - Addresses, loops and elements ------------*- C++ -*-===//
//
// The vocabulary of generated code, on the host and in kernels. Buffers are
// bare pointers, all index arithmetic is i64, and a value is a scalar or a
// vector with one lane for each iteration of a loop.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_CODEBUILDER_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_CODEBUILDER_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Builders.h"

namespace mlir::dtensor {

/// An extent or a stride: a constant times some values. Keeping the product
/// apart shows that two loops can merge even where their extents are dynamic.
class Size {
public:
  Size(int64_t constant = 0) : scale(constant) {}
  explicit Size(Value value);

  std::optional<int64_t> getConstant() const;
  /// The magnitude, with a guess for the dynamic factors.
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
  /// `type` may be a vector type.
  Value integer(Type type, int64_t value);
  Value real(Type type, double value);
  Value zero(Type type);
  /// An integer or float attribute, in its register type.
  Value constant(TypedAttr scalar);
  /// 0, 1, 2, ... in `lanes` integers.
  Value iota(Type element, int64_t lanes);
  /// A vector or a single lane stays as it is.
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
  /// The least n for which 2^n >= `count`, an i64.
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

  /// An scf.for that carries `state`; just the body if it runs exactly once.
  Values loop(Value begin, Value end, Value step, ValueRange state,
              function_ref<Values(Value index, ValueRange state)> body);
  /// The same with a step of 1 and no state.
  void loop(Value begin, Value end, function_ref<void(Value index)> body);
  /// Runs `body` if `condition` holds, with no branch if that is a constant.
  void when(Value condition, function_ref<void()> body);
  /// The same for a body that gives values.
  Values when(Value condition, ValueRange otherwise,
              function_ref<Values()> body);

  /// In registers, an index is an i64, and an f16 or a bf16 is the f32 that
  /// equals it. In memory the halves are i16, and a boolean is an i8.
  static Type getRegisterType(Type element);
  static Type getStorageType(Type element);
  Value fromStorage(Value stored, Type element);
  Value toStorage(Value value, Type element);
  /// The `element` that is nearest to the f32 `value`, if that is a half.
  virtual Value roundTo(Value value, Type element);

  /// The address of `base[offset]`, or a vector of them.
  Value address(Value base, Type element, Value offset);
  /// Lanes outside `mask`, which may be null, are not read and give zero. A
  /// vector comes from a vector of addresses, or from consecutive ones.
  virtual Value load(Value address, Type element, int64_t lanes = 1,
                     Value mask = {});
  virtual void store(Value value, Value address, Type element, Value mask = {});
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_CODEBUILDER_H
