//===- FormExchanges.cpp - Small collectives over peer memory -------------===//

#include "dtensor/Dialect/Collective/Transforms/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::collective {
#define GEN_PASS_DEF_FORMEXCHANGESPASS
#include "dtensor/Dialect/Collective/Transforms/Passes.h.inc"
} // namespace mlir::collective

namespace {
struct FormExchanges
    : mlir::collective::impl::FormExchangesPassBase<FormExchanges> {
  void runOnOperation() override {}
};
} // namespace
