//===- Sizes.cpp - Expressions of a function's symbolic sizes -------------===//

#include "dtensor/Analysis/Sizes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace mlir::dtensor;

static constexpr int64_t infinity = std::numeric_limits<int64_t>::max();
static constexpr int64_t largeSize = 512;

Sizes::Sizes(func::FuncOp function) : function(function) {
  unsigned end = function.getNumArguments();
  for (unsigned index : llvm::seq(end - getNumSizes(function), end)) {
    DictionaryAttr attrs = function.getArgAttrDict(index);
    auto name = attrs.getAs<StringAttr>(attr_names::name);
    auto range = attrs.getAs<DenseI64ArrayAttr>(attr_names::range);
    int64_t typical =
        attrs.getAs<IntegerAttr>(attr_names::typical).getValue().getSExtValue();
    AffineExpr symbol =
        getAffineSymbolExpr(declared.size(), function.getContext());
    declared.push_back(
        {name ? name.getValue() : "", {range[0], range[1]}, typical});
    anyValues[symbol] = {range[0], range[1] - 1};
    int64_t large = std::min(std::max(typical, largeSize), range[1] - 1);
    for (auto [sample, value] :
         llvm::zip_equal(samples, std::array{range[0], typical, large}))
      sample[symbol] = {value, value};
  }
  if (auto recorded = function->getAttrOfType<ArrayAttr>(attr_names::minima)) {
    for (AffineMap map : recorded.getAsValueRange<AffineMapAttr>()) {
      minimumSymbols[{map.getResult(0), map.getResult(1)}] =
          getAffineSymbolExpr(getNumSymbols(), function.getContext());
      minima.push_back({map.getResult(0), map.getResult(1)});
    }
  }
}

ValueRange Sizes::getArguments() {
  return function.getArguments().take_back(declared.size());
}

AffineExpr Sizes::constant(int64_t value) {
  return getAffineConstantExpr(value, function.getContext());
}

AffineExpr Sizes::min(AffineExpr lhs, AffineExpr rhs) {
  if (AffineExpr known = minimumSymbols.lookup({lhs, rhs}))
    return known;
  if (AffineExpr known = minimumSymbols.lookup({rhs, lhs}))
    return known;
  if (llvm::is_contained(getMinimum(lhs), rhs) || isNonNegative(rhs - lhs))
    return lhs;
  if (llvm::is_contained(getMinimum(rhs), lhs) || isNonNegative(lhs - rhs))
    return rhs;
  AffineExpr symbol = getAffineSymbolExpr(getNumSymbols(), lhs.getContext());
  minima.push_back({lhs, rhs});
  return minimumSymbols[{lhs, rhs}] = symbol;
}

ArrayRef<AffineExpr> Sizes::getMinimum(AffineExpr expr) const {
  auto symbol = dyn_cast<AffineSymbolExpr>(expr);
  if (!symbol || symbol.getPosition() < declared.size())
    return {};
  return minima[symbol.getPosition() - declared.size()];
}

AffineExpr Sizes::simplify(AffineExpr expr) const {
  return expr.isSymbolicOrConstant()
             ? simplifyAffineExpr(expr, /*numDims=*/0, getNumSymbols())
             : expr;
}

bool Sizes::isNonNegative(AffineExpr expr) {
  // Interval arithmetic misses terms that cancel, as in s0 - s0, so simplify
  // and try again. That is slow, so first rule out expressions that are
  // negative at a sample point.
  return bound(expr, anyValues).low >= 0 ||
         (llvm::all_of(samples,
                       [&](Case &at) { return bound(expr, at).low >= 0; }) &&
          bound(simplify(expr), anyValues).low >= 0);
}

bool Sizes::areEqual(AffineExpr lhs, AffineExpr rhs) {
  return lhs == rhs || (isNonNegative(lhs - rhs) && isNonNegative(rhs - lhs));
}

int64_t Sizes::evaluate(AffineExpr expr, Sample sample) {
  return bound(expr, samples[static_cast<size_t>(sample)]).high;
}

static int64_t apply(AffineExprKind kind, int64_t lhs, int64_t rhs) {
  __int128 wide = lhs;
  if (kind == AffineExprKind::Add)
    wide += rhs;
  else if (kind == AffineExprKind::Mul)
    wide *= rhs;
  else if (kind == AffineExprKind::FloorDiv)
    wide = llvm::divideFloorSigned(lhs, rhs);
  else if (kind == AffineExprKind::CeilDiv)
    wide = llvm::divideCeilSigned(lhs, rhs);
  else
    wide = llvm::mod(lhs, rhs);
  return static_cast<int64_t>(std::clamp<__int128>(wide, -infinity, infinity));
}

Sizes::Bounds Sizes::bound(AffineExpr expr, Case &known) {
  if (auto constant = dyn_cast<AffineConstantExpr>(expr))
    return {constant.getValue(), constant.getValue()};
  if (auto found = known.find(expr); found != known.end())
    return found->second;
  if (ArrayRef<AffineExpr> operands = getMinimum(expr); !operands.empty()) {
    Bounds lhs = bound(operands[0], known), rhs = bound(operands[1], known);
    return known[expr] = {std::min(lhs.low, rhs.low),
                          std::min(lhs.high, rhs.high)};
  }
  constexpr Bounds unbounded = {-infinity, infinity};
  auto binary = dyn_cast<AffineBinaryOpExpr>(expr);
  if (!binary)
    return unbounded;

  AffineExprKind kind = expr.getKind();
  Bounds lhs = bound(binary.getLHS(), known);
  Bounds rhs = bound(binary.getRHS(), known);
  if (kind != AffineExprKind::Add && kind != AffineExprKind::Mul) {
    if (rhs.low < 0)
      return known[expr] = unbounded;
    // A compiled program treats a divisor of 0 as 1.
    rhs = {std::max<int64_t>(rhs.low, 1), std::max<int64_t>(rhs.high, 1)};
  }
  if (kind == AffineExprKind::Mod &&
      (lhs.low != lhs.high || rhs.low != rhs.high))
    return known[expr] = {0, rhs.high - 1};
  auto [low, high] = std::minmax(
      {apply(kind, lhs.low, rhs.low), apply(kind, lhs.low, rhs.high),
       apply(kind, lhs.high, rhs.low), apply(kind, lhs.high, rhs.high)});
  return known[expr] = {low, high};
}

AffineMapAttr Sizes::getShapeAttr(ArrayRef<AffineExpr> shape) {
  MLIRContext *context = function.getContext();
  unsigned numSymbols = declared.size();
  for (AffineExpr size : shape)
    size.walk([&](AffineExpr part) {
      if (auto symbol = dyn_cast<AffineSymbolExpr>(part))
        numSymbols = std::max(numSymbols, symbol.getPosition() + 1);
    });
  auto getMap = [&](unsigned symbols, ArrayRef<AffineExpr> results) {
    return AffineMapAttr::get(AffineMap::get(0, symbols, results, context));
  };
  if (numSymbols > declared.size()) {
    SmallVector<Attribute> maps;
    for (ArrayRef<AffineExpr> operands : minima)
      maps.push_back(getMap(declared.size() + maps.size(), operands));
    function->setAttr(attr_names::minima, ArrayAttr::get(context, maps));
  }
  return getMap(numSymbols, shape);
}

//===----------------------------------------------------------------------===//
// SizeBuilder
//===----------------------------------------------------------------------===//

SizeBuilder::SizeBuilder(const OpBuilder &at, Location loc, Sizes &sizes,
                         ValueRange arguments, Resolver resolver)
    : builder(at), loc(loc), sizes(sizes), resolver(std::move(resolver)) {
  for (auto [index, argument] : llvm::enumerate(arguments))
    built[builder.getAffineSymbolExpr(index)] = argument;
}

template <typename OpT>
Value SizeBuilder::combine(AffineExpr lhs, AffineExpr rhs) {
  Value left = build(lhs), right = build(rhs);
  return left && right ? builder.createOrFold<OpT>(loc, left, right) : nullptr;
}

/// If `expr` is `x * -1`, returns `x`, and otherwise null.
static AffineExpr getNegated(AffineExpr expr) {
  auto product = dyn_cast<AffineBinaryOpExpr>(expr);
  return expr.getKind() == AffineExprKind::Mul && product.getRHS() == -1
             ? product.getLHS()
             : nullptr;
}

Value SizeBuilder::buildBinary(AffineBinaryOpExpr expr) {
  AffineExpr lhs = expr.getLHS(), rhs = expr.getRHS();
  switch (expr.getKind()) {
  case AffineExprKind::Add:
    return getNegated(rhs) ? combine<arith::SubIOp>(lhs, getNegated(rhs))
                           : combine<arith::AddIOp>(lhs, rhs);
  case AffineExprKind::Mul:
    if (ArrayRef<AffineExpr> of = sizes.getMinimum(lhs);
        rhs == -1 && !of.empty())
      return combine<arith::MaxSIOp>(-of[0], -of[1]);
    return combine<arith::MulIOp>(lhs, rhs);
  case AffineExprKind::FloorDiv:
    return combine<arith::FloorDivSIOp>(lhs, rhs);
  case AffineExprKind::CeilDiv:
    return combine<arith::CeilDivSIOp>(lhs, rhs);
  default:
    Value remainder = combine<arith::RemSIOp>(lhs, rhs);
    if (!remainder || sizes.isNonNegative(lhs))
      return remainder;
    Value positive =
        builder.createOrFold<arith::AddIOp>(loc, remainder, build(rhs));
    return builder.createOrFold<arith::RemSIOp>(loc, positive, build(rhs));
  }
}

Value SizeBuilder::build(AffineExpr expr) {
  if (Value known = built.lookup(expr))
    return known;
  Value value;
  if (auto constant = dyn_cast<AffineConstantExpr>(expr))
    value = arith::ConstantIndexOp::create(builder, loc, constant.getValue());
  else if (auto binary = dyn_cast<AffineBinaryOpExpr>(expr))
    value = buildBinary(binary);
  else if (ArrayRef<AffineExpr> of = sizes.getMinimum(expr); !of.empty())
    value = combine<arith::MinSIOp>(of[0], of[1]);
  else if (resolver)
    value = resolver(cast<AffineDimExpr>(expr));
  return built[expr] = value;
}

SmallVector<OpFoldResult> SizeBuilder::build(ShapedType type,
                                             ArrayRef<AffineExpr> shape) {
  SmallVector<OpFoldResult> mixed;
  for (auto [size, expr] : llvm::zip_equal(type.getShape(), shape))
    mixed.push_back(ShapedType::isStatic(size)
                        ? OpFoldResult(builder.getIndexAttr(size))
                        : build(expr));
  return mixed;
}
