//===- CodeBuilder.cpp - Addresses, loops and elements --------------------===//

#include "Codegen/CodeBuilder.h"

#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;

Size::Size(Value value) : scale(1) {
  if (std::optional<int64_t> constant = getConstantIntValue(value))
    scale = *constant;
  else
    factors.push_back(value);
}

std::optional<int64_t> Size::getConstant() const {
  return factors.empty() ? std::optional(scale) : std::nullopt;
}

double Size::estimate() const {
  constexpr double typicalExtent = 64;
  return std::abs(static_cast<double>(scale)) *
         std::pow(typicalExtent, factors.size());
}

Size Size::operator*(const Size &other) const {
  Size product(scale * other.scale);
  if (product.scale != 0) {
    product.factors = factors;
    llvm::append_range(product.factors, other.factors);
  }
  return product;
}

bool Size::operator==(const Size &other) const {
  return scale == other.scale &&
         std::is_permutation(factors.begin(), factors.end(),
                             other.factors.begin(), other.factors.end());
}

Type CodeBuilder::withLanesOf(Value like, Type element) {
  auto vector = dyn_cast<VectorType>(like.getType());
  return vector ? vector.clone(element) : element;
}

Value CodeBuilder::i64(const Size &size) {
  Value product = i64(size.scale);
  for (Value factor : size.factors)
    product = mul(factor, product);
  return product;
}

static Value splat(CodeBuilder &builder, Type type, TypedAttr scalar) {
  auto vector = dyn_cast<VectorType>(type);
  return arith::ConstantOp::create(
      builder, vector ? cast<TypedAttr>(
                            DenseElementsAttr::get(vector, Attribute(scalar)))
                      : scalar);
}

Value CodeBuilder::integer(Type type, int64_t value) {
  Type element = getElementTypeOrSelf(type);
  APInt bits(element.getIntOrFloatBitWidth(), value, /*isSigned=*/true,
             /*implicitTrunc=*/true);
  return splat(*this, type, getIntegerAttr(element, bits));
}

Value CodeBuilder::real(Type type, double value) {
  return splat(*this, type, getFloatAttr(getElementTypeOrSelf(type), value));
}

Value CodeBuilder::zero(Type type) {
  return arith::ConstantOp::create(*this, getZeroAttr(type));
}

Value CodeBuilder::constant(TypedAttr scalar) {
  Type type = getRegisterType(scalar.getType());
  if (auto number = dyn_cast<FloatAttr>(scalar))
    return real(type, number.getValueAsDouble());
  return integer(type, cast<IntegerAttr>(scalar).getInt());
}

Value CodeBuilder::iota(Type element, int64_t lanes) {
  SmallVector<Attribute> values;
  for (int64_t lane : llvm::seq(lanes))
    values.push_back(getIntegerAttr(element, lane));
  return arith::ConstantOp::create(
      *this, DenseElementsAttr::get(VectorType::get(lanes, element), values));
}

Value CodeBuilder::broadcast(Value value, int64_t lanes) {
  if (lanes == 1 || isa<VectorType>(value.getType()))
    return value;
  return createOrFold<vector::BroadcastOp>(
      VectorType::get(lanes, value.getType()), value);
}

Value CodeBuilder::log2Ceil(Value count) {
  Value highest = sub(max(count, i64(1)), i64(1));
  return sub(i64(64), createOrFold<math::CountLeadingZerosOp>(highest));
}

Value CodeBuilder::negate(Value condition) {
  return equal(condition, zero(condition.getType()));
}

Values CodeBuilder::loop(Value begin, Value end, Value step, ValueRange state,
                         function_ref<Values(Value, ValueRange)> body) {
  if (auto bounds = getConstantIntValues({begin, end, step})) {
    int64_t length = (*bounds)[1] - (*bounds)[0];
    if (length <= (*bounds)[2])
      return length <= 0 ? Values(state) : body(begin, state);
  }
  auto op = scf::ForOp::create(*this, begin, end, step, state,
                               [](OpBuilder &, Location, Value, ValueRange) {});
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBody());
  scf::YieldOp::create(*this,
                       body(op.getInductionVar(), op.getRegionIterArgs()));
  return op.getResults();
}

void CodeBuilder::loop(Value begin, Value end, function_ref<void(Value)> body) {
  loop(begin, end, i64(1), {}, [&](Value index, ValueRange) {
    body(index);
    return Values();
  });
}

void CodeBuilder::when(Value condition, function_ref<void()> body) {
  when(condition, {}, [&] {
    body();
    return Values();
  });
}

Values CodeBuilder::when(Value condition, ValueRange otherwise,
                         function_ref<Values()> body) {
  if (std::optional<int64_t> known = getConstantIntValue(condition))
    return *known != 0 ? body() : Values(otherwise);
  auto op = scf::IfOp::create(*this, otherwise.getTypes(), condition,
                              /*addThenBlock=*/true,
                              /*addElseBlock=*/!otherwise.empty());
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.thenBlock());
  scf::YieldOp::create(*this, body());
  if (!otherwise.empty()) {
    setInsertionPointToStart(op.elseBlock());
    scf::YieldOp::create(*this, otherwise);
  }
  return op.getResults();
}

static bool is16BitFloat(Type type) { return type.isF16() || type.isBF16(); }

Type CodeBuilder::getRegisterType(Type element) {
  if (element.isIndex())
    return IntegerType::get(element.getContext(), 64);
  return is16BitFloat(element) ? Float32Type::get(element.getContext())
                               : element;
}

Type CodeBuilder::getStorageType(Type element) {
  if (element.isInteger(1) || is16BitFloat(element))
    return IntegerType::get(element.getContext(), 8 * getElementBytes(element));
  return getRegisterType(element);
}

Value CodeBuilder::fromStorage(Value stored, Type element) {
  if (element.isInteger(1))
    return negate(equal(stored, zero(stored.getType())));
  if (!is16BitFloat(element))
    return stored;
  Type f32 = withLanesOf(stored, getF32Type());
  if (element.isF16())
    return arith::ExtFOp::create(
        *this, f32,
        createOrFold<arith::BitcastOp>(withLanesOf(stored, element), stored));
  Type bits = withLanesOf(stored, getI32Type());
  Value wide = arith::ExtUIOp::create(*this, bits, stored);
  return arith::BitcastOp::create(
      *this, f32, arith::ShLIOp::create(*this, wide, integer(bits, 16)));
}

Value CodeBuilder::toStorage(Value value, Type element) {
  Type stored = withLanesOf(value, getStorageType(element));
  if (element.isInteger(1))
    return arith::ExtUIOp::create(*this, stored, value);
  if (!is16BitFloat(element))
    return value;
  if (element.isF16())
    return arith::BitcastOp::create(
        *this, stored,
        arith::TruncFOp::create(*this, withLanesOf(value, element), value));
  Type bits = withLanesOf(value, getI32Type());
  Value wide = arith::BitcastOp::create(*this, bits, value);
  return arith::TruncIOp::create(
      *this, stored, arith::ShRUIOp::create(*this, wide, integer(bits, 16)));
}

Value CodeBuilder::roundTo(Value value, Type element) {
  if (element.isF16())
    return fromStorage(toStorage(value, element), element);
  if (!element.isBF16())
    return value;
  // Round to nearest, ties to even, by hand: for `truncf`, LLVM would call a
  // function that libgcc 12 lacks.
  Type type = withLanesOf(value, getI32Type());
  Value bits = arith::BitcastOp::create(*this, type, value);
  Value isOdd = both(arith::ShRUIOp::create(*this, bits, integer(type, 16)),
                     integer(type, 1));
  Value rounded = both(add(bits, add(isOdd, integer(type, 0x7fff))),
                       integer(type, -0x10000));
  Value isNan =
      arith::CmpFOp::create(*this, arith::CmpFPredicate::UNO, value, value);
  return arith::BitcastOp::create(
      *this, value.getType(),
      select(isNan, integer(type, 0x7fc00000), rounded));
}

Value CodeBuilder::address(Value base, Type element, Value offset) {
  if (isZeroInteger(offset))
    return base;
  return LLVM::GEPOp::create(*this, withLanesOf(offset, base.getType()),
                             getStorageType(element), base, offset);
}

Value CodeBuilder::load(Value address, Type element, int64_t lanes,
                        Value mask) {
  Type type = getStorageType(element);
  if (lanes > 1)
    type = VectorType::get(lanes, type);
  auto alignment = static_cast<uint32_t>(getElementBytes(element));
  Value stored;
  if (isa<VectorType>(address.getType())) {
    stored = LLVM::masked_gather::create(
        *this, type, address,
        mask ? mask : integer(withLanesOf(address, getI1Type()), 1), zero(type),
        alignment);
  } else if (!mask) {
    stored = LLVM::LoadOp::create(*this, type, address, alignment);
  } else if (lanes > 1) {
    stored = LLVM::MaskedLoadOp::create(*this, type, address, mask, zero(type),
                                        alignment);
  } else {
    stored = when(mask, zero(type), [&] {
      return Values{LLVM::LoadOp::create(*this, type, address, alignment)};
    })[0];
  }
  return fromStorage(stored, element);
}

void CodeBuilder::store(Value value, Value address, Type element, Value mask) {
  Value stored = toStorage(value, element);
  auto alignment = static_cast<uint32_t>(getElementBytes(element));
  if (isa<VectorType>(address.getType()))
    LLVM::masked_scatter::create(
        *this, stored, address,
        mask ? mask : integer(withLanesOf(address, getI1Type()), 1), alignment);
  else if (mask)
    LLVM::MaskedStoreOp::create(*this, stored, address, mask, alignment);
  else
    LLVM::StoreOp::create(*this, stored, address, alignment);
}
