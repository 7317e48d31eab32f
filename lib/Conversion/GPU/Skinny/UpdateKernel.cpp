//===- UpdateKernel.cpp - The kernel of a scatter dispatch ----------------===//

#include "GPU/Skinny/UpdateKernel.h"

#include "GPU/Skinny/StoreBuilder.h"

using namespace mlir;
using namespace mlir::dtensor;

LogicalResult dtensor::launchShortScatter(Launcher &launcher,
                                          kernel::DispatchOp op) {
  ValueRange results = op.getBody()->getTerminator()->getOperands();
  SkinnyPlan plan;
  StringRef reason =
      results.size() == 1 && results[0].getDefiningOp<compute::ScatterOp>()
          ? plan.buildFor(op)
          : "it must yield the result of one scatter";
  if (!reason.empty())
    return op.emitOpError("cannot run as a scatter: ") << reason;

  // The boxes of the updates follow each other in the grid.
  CodeBuilder &host = launcher.host;
  const HostValues &values = launcher.context.getHostValues();
  Values edges = {host.i64(0)};
  SmallVector<Axis> boxes;
  for (const SkinnyPlan::Store &store : plan.plainStores) {
    boxes.emplace_back(store.columnDims, getSizes(store, values));
    edges.push_back(host.add(edges.back(), host.i64(boxes.back().getCount())));
  }
  Size count(edges.back());

  Type element = values.getView(results[0]).element;
  launcher.work = {"kernel", "scatter_", element, countBytes(plan, values), {}};
  llvm::raw_string_ostream(launcher.work.name) << element;
  int64_t numOps = 0;
  op.getBody()->walk([&](Operation *) { ++numOps; });
  launcher.work.details = {
      {"Ops", {count * llvm::divideCeilSigned(numOps, std::ssize(boxes))}}};

  auto buildThread = [&](DeviceBuilder &builder, Value index) {
    StoreBuilder stores(builder, launcher.context);
    for (auto [store, box, begin] : llvm::zip(plan.plainStores, boxes, edges)) {
      Value number = builder.sub(index, begin);
      builder.when(builder.inRange(number, builder.i64(box.getCount())), [&] {
        ElementBuilder origin(builder, launcher.context, {},
                              Values(store.sizes.size(), builder.i64(0)));
        stores.commit(stores.prepare(store, origin.atIndex(box, number)));
      });
    }
  };
  launcher.launch(KernelVariants::withoutVectors(count),
                  [&](DeviceBuilder &builder) {
                    builder.forEachThread(count, [&](Value index) {
                      buildThread(builder, index);
                    });
                  });
  return success();
}
