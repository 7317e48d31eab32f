//===- Epilogue.cpp - What a library can do after a matmul ----------------===//
//
// Models write GELU in many ways, so a body is expanded and compared as a
// polynomial in x and t = tanh(sqrt(2 / pi) (x + 0.044715 x^3)).
//
//===----------------------------------------------------------------------===//

#include "dtensor/Dialect/Kernel/Transforms/Epilogue.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

#include <map>
#include <numbers>

using namespace mlir;
using namespace mlir::dtensor;

/// Maps (power of x, power of t) to a coefficient. An empty map stands for a
/// value that is not such a polynomial.
using Polynomial = std::map<std::pair<int, int>, double>;

static bool isClose(const Polynomial &a, const Polynomial &b) {
  // Constants have been rounded to f32.
  constexpr double tolerance = 1e-6;
  return llvm::equal(a, b, [](auto term, auto other) {
    return term.first == other.first &&
           std::abs(term.second - other.second) <= tolerance * other.second;
  });
}

static Polynomial add(Polynomial a, const Polynomial &b) {
  if (a.empty() || b.empty())
    return {};
  for (auto [powers, coefficient] : b)
    a[powers] += coefficient;
  return a;
}

static Polynomial multiply(const Polynomial &a, const Polynomial &b) {
  Polynomial terms;
  for (auto [left, first] : a)
    for (auto [right, second] : b)
      terms[{left.first + right.first, left.second + right.second}] +=
          first * second;
  bool isBeyondGelu = llvm::any_of(terms, [](auto term) {
    return term.first.first > 3 || term.first.second > 1;
  });
  return isBeyondGelu ? Polynomial() : terms;
}

namespace {

class BodyReader {
public:
  explicit BodyReader(Type result) : result(result) {}

  Value stripCasts(Value value) const {
    while (isa_and_nonnull<arith::ExtFOp, arith::TruncFOp>(
               value.getDefiningOp()) &&
           (value.getType().isF32() || value.getType() == result))
      value = value.getDefiningOp()->getOperand(0);
    return value;
  }

  std::optional<Activation> findActivation(Block &body, Value x);

private:
  Polynomial lookup(Value value) const {
    APFloat constant(0.0);
    if (matchPattern(value, m_ConstantFloat(&constant)))
      return {{{0, 0}, constant.convertToDouble()}};
    return polynomials.lookup(stripCasts(value));
  }
  Polynomial evaluate(Operation *op) const;

  Type result;
  DenseMap<Value, Polynomial> polynomials;
};

} // namespace

Polynomial BodyReader::evaluate(Operation *op) const {
  auto operand = [&](unsigned index) { return lookup(op->getOperand(index)); };
  if (isa<arith::AddFOp>(op))
    return add(operand(0), operand(1));
  if (isa<arith::MulFOp>(op))
    return multiply(operand(0), operand(1));
  if (isa<math::PowFOp>(op) && operand(1) == Polynomial{{{0, 0}, 3}})
    return multiply(operand(0), multiply(operand(0), operand(0)));
  double scale = std::sqrt(2 / std::numbers::pi);
  if (isa<math::TanhOp>(op) &&
      isClose(operand(0), {{{1, 0}, scale}, {{3, 0}, 0.044715 * scale}}))
    return {{{0, 1}, 1}};
  return {};
}

std::optional<Activation> BodyReader::findActivation(Block &body, Value x) {
  Value yielded = stripCasts(body.getTerminator()->getOperand(0));
  if (yielded == x)
    return Activation::None;
  if (auto op = yielded.getDefiningOp<arith::MaxNumFOp>())
    for (unsigned side : {0, 1})
      if (stripCasts(op->getOperand(side)) == x &&
          matchPattern(op->getOperand(1 - side), m_AnyZeroFloat()))
        return Activation::Relu;

  polynomials[x] = {{{1, 0}, 1}};
  for (Operation &op : body)
    if (op.getNumResults() == 1)
      polynomials.try_emplace(op.getResult(0), evaluate(&op));
  if (isClose(lookup(yielded), {{{1, 0}, 0.5}, {{1, 1}, 0.5}}))
    return Activation::Gelu;
  return std::nullopt;
}

std::optional<Epilogue> Epilogue::match(linalg::GenericOp matmul,
                                        linalg::GenericOp user) {
  Block &body = *user.getBody();
  Value sums = matmul.getResult(0);
  if (user.getNumDpsInits() != 1 || user.getNumReductionLoops() != 0 ||
      !getElementTypeOrSelf(sums).isF32() ||
      !llvm::all_of(llvm::make_pointer_range(body), isMemoryEffectFree))
    return std::nullopt;
  Type type = getElementTypeOrSelf(user.getOutputs().front());
  if (!type.isF32() && type != getElementTypeOrSelf(matmul.getInputs()[0]))
    return std::nullopt;

  Epilogue epilogue;
  Value x;
  OpOperand *addend = nullptr;
  for (OpOperand &operand : user->getOpOperands()) {
    if (operand.get() == sums)
      x = user.getMatchingBlockArgument(&operand);
    else if (user.payloadUsesValueFromOperand(&operand) &&
             std::exchange(addend, &operand))
      return std::nullopt;
  }
  BodyReader reader(type);
  if (addend) {
    epilogue.accumulates = user.isDpsInit(addend);
    epilogue.bias = epilogue.accumulates ? nullptr : addend;
    Value bias = user.getMatchingBlockArgument(addend);
    auto sumsInBody = body.getOps<arith::AddFOp>();
    auto biased = llvm::find_if(sumsInBody, [&](arith::AddFOp op) {
      std::array terms{reader.stripCasts(op.getLhs()),
                       reader.stripCasts(op.getRhs())};
      return llvm::is_contained(terms, x) && llvm::is_contained(terms, bias);
    });
    if (biased == sumsInBody.end() || bias.getType() != type)
      return std::nullopt;
    x = *biased;
  }
  std::optional<Activation> activation =
      x ? reader.findActivation(body, x) : std::nullopt;
  if (!activation || (epilogue.accumulates && activation != Activation::None))
    return std::nullopt;
  epilogue.activation = *activation;
  return epilogue;
}
