//===- Stats.cpp - The op's sharding rule and its lowering ----------------===//

#include "Stats.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include "StatsDialect.cpp.inc"

#define GET_OP_CLASSES
#include "StatsOps.cpp.inc"

using namespace mlir;
using namespace stats;

void StatsDialect::initialize() { addOperations<RowsOp>(); }

LogicalResult RowsOp::verify() {
  ArrayRef<int64_t> rows = getInput().getType().getShape().take_front();
  if (getSum().getType().getShape() != rows ||
      getMax().getType().getShape() != rows)
    return emitOpError("needs one element of each result for each row");
  return success();
}

dtensor::ShardingRule RowsOp::getShardingRule() {
  dtensor::ShardingRule rule;
  unsigned row = rule.addFactor(getInput().getType().getDimSize(0));
  unsigned column = rule.addFactor(getInput().getType().getDimSize(1));
  rule.operands = {{&getInputMutable(), {{row}, {column}}}};
  // Neither result has `column`, so each says how the ranks' terms combine.
  rule.results = {{{{row}}, dtensor::Reduction::Sum},
                  {{{row}}, dtensor::Reduction::Max}};
  return rule;
}

static Value reduceRows(ImplicitLocOpBuilder &b, Value matrix,
                        arith::AtomicRMWKind kind) {
  Type type = b.getF32Type();
  Value identity = arith::getIdentityValue(kind, type, b, b.getLoc());
  Value empty = tensor::EmptyOp::create(
      b, {tensor::getMixedSize(b, b.getLoc(), matrix, 0)}, type);
  Value start = linalg::FillOp::create(b, identity, empty).getResult(0);
  auto combine = [&](OpBuilder &body, Location loc, ValueRange terms) {
    linalg::YieldOp::create(
        body, loc, arith::getReductionOp(kind, body, loc, terms[0], terms[1]));
  };
  return linalg::ReduceOp::create(b, matrix, start, {1}, combine).getResult(0);
}

namespace {
struct Lower : PassWrapper<Lower, OperationPass<>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(Lower)

  StringRef getArgument() const override { return "stats-lower"; }

  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<arith::ArithDialect, linalg::LinalgDialect,
                    tensor::TensorDialect>();
  }

  void runOnOperation() override {
    getOperation()->walk([](RowsOp op) {
      ImplicitLocOpBuilder b(op.getLoc(), op);
      op->replaceAllUsesWith(ValueRange{
          reduceRows(b, op.getInput(), arith::AtomicRMWKind::addf),
          reduceRows(b, op.getInput(), arith::AtomicRMWKind::maximumf)});
      op.erase();
    });
  }
};
} // namespace

std::unique_ptr<Pass> stats::createLowerPass() {
  return std::make_unique<Lower>();
}
