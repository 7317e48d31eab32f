//===- RowNest.cpp - A kernel.rows as loops and strides -------------------===//

#include "Codegen/RowNest.h"

#include "Codegen/BodyTranslator.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Whether only `op` uses `buffer`. A view of the workspace stands for an
/// allocation, so no other value aliases it while it is live.
static bool isPrivateTo(kernel::RowsOp op, Value buffer) {
  return buffer.getDefiningOp<memref::ViewOp>() &&
         llvm::all_of(buffer.getUsers(),
                      [&](Operation *user) { return op->isAncestor(user); });
}

FailureOr<RowNest> RowNest::get(kernel::RowsOp op, const HostValues &values,
                                CodeBuilder &host) {
  auto generics = op.getBody()->getOps<linalg::GenericOp>();
  size_t rank = op.getRank();
  SmallVector<Loop> loops;
  for (linalg::GenericOp generic : generics)
    if (generic.getNumLoops() > loops.size())
      loops = getLoops(generic, values);

  RowNest rows;
  DenseMap<std::pair<Value, ArrayRef<AffineExpr>>, size_t> known;
  for (linalg::GenericOp generic : generics) {
    Sweep &sweep = rows.sweeps.emplace_back();
    sweep.body = generic.getBody();
    sweep.hasColumns = generic.getNumLoops() > rank;
    for (Operation &nested : *sweep.body)
      if (failed(BodyTranslator::verify(&nested)))
        return failure();

    for (OpOperand &operand : generic->getOpOperands()) {
      BlockArgument value = generic.getMatchingBlockArgument(&operand);
      bool isOutput = generic.isDpsInit(&operand);
      if (!isOutput && value.use_empty())
        continue;
      AffineMap map = generic.getMatchingIndexingMap(&operand);
      auto [entry, isNew] = known.try_emplace({operand.get(), map.getResults()},
                                              rows.roles.size());
      if (isNew) {
        FailureOr<Access> access = addAccess(loops, operand, values, host);
        if (failed(access))
          return failure();
        rows.nest.accesses.push_back(*access);
        bool hasColumns =
            llvm::any_of(llvm::seq(rank, loops.size()), [&](size_t column) {
              return map.isFunctionOfDim(column);
            });
        rows.roles.push_back(
            {hasColumns, /*isWritten=*/false, isPrivateTo(op, operand.get())});
      }
      Use use{value, entry->second};
      Role &role = rows.roles[use.access];
      if (isOutput && sweep.hasColumns && !role.hasColumns)
        use.combiner = kernel::findCombiner(
            value, generic.getMatchingYieldValue(&operand)->get());
      else if (!value.use_empty())
        sweep.inputs.push_back(use);
      if (isOutput) {
        role.isWritten = true;
        sweep.outputs.push_back(use);
      }
    }
    generic.walk([&](linalg::IndexOp index) {
      sweep.inputs.push_back({index, rows.roles.size()});
      rows.nest.accesses.push_back(addAccess(loops, index));
      rows.roles.push_back({/*hasColumns=*/index.getDim() >= rank});
    });
  }

  rows.nest.parallel.assign(loops.begin(), loops.begin() + rank);
  rows.nest.carried.assign(loops.begin() + rank, loops.end());
  mergeNeighbours(rows.nest.parallel);
  mergeNeighbours(rows.nest.carried);
  return rows;
}

void RowNest::Sweep::runOnRow(CodeBuilder &builder, KernelContext &context,
                              MutableArrayRef<Value> scalars,
                              Value isActive) const {
  BodyTranslator translator(builder, context, /*lanes=*/1, isActive);
  for (const Use &input : inputs)
    translator.bind(input.value, scalars[input.access]);
  for (auto [output, value] :
       llvm::zip_equal(outputs, translator.translate(*body)))
    scalars[output.access] = value;
}
