//===- Passes.td - Scheduling collectives ------------------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_COLLECTIVE_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_COLLECTIVE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class SchedulePass<string name> : Pass<name, "::mlir::func::FuncOp"> {
  let options = [
    Option<"isForGpu", "gpu", "bool", "false",
           "Use a GPU's defaults for costs that 'dtensor.cost_model' omits">,
  ];
}

def BucketPass : SchedulePass<"collective-bucket"> {
  let summary = "Merges small collectives into one";
  let description = [{
    Collectives of the same kind, group and element type are merged if their
    time is mostly latency. The merged collective runs where the last of them
    did. Only cheap ops, such as views and casts, are postponed to allow that:
    no matmul or other collective starts later than before.

    All-reduces of up to 1 MiB that are only returned, as gradients are, merge
    into buckets of up to 25 MiB whatever their time.
  }];
  let dependentDialects = ["::mlir::tensor::TensorDialect"];
}

def OverlapPass : SchedulePass<"collective-overlap"> {
  let summary = "Starts collectives early and waits for them late";
  let description = [{
    Ops that are independent of a collective are moved between its start and its
    wait, until they hide its time or the cost model's `schedule_memory` is used
    up. Collectives keep their order.

    A matmul that only the function's results need, such as a weight's gradient,
    may also be postponed to a later collective that nothing else hides.
  }];
}

def ChunkPass : SchedulePass<"collective-chunk"> {
  let summary = "Overlaps a matmul with its own all-gather or reduce-scatter";
  let description = [{
    This applies to an all-gather before matmuls, or a reduce-scatter after one,
    that no other work hides. The collective and the matmuls are split into 2, 4
    or 8 chunks if the cost model says that it is faster. One chunk is sent
    while another is multiplied.

    Sizes may be symbolic. The chunks of an all-gather are rows of each rank's
    shard, and the matmuls write them in place into their results.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def FinishSchedulePass
    : Pass<"collective-finish-schedule", "::mlir::func::FuncOp"> {
  let summary = "Inlines each `collective.local`, once the schedule is fixed";
  let description = [{
    After this the function may differ between ranks. So its
    `collective.uniform` attribute, which the other scheduling passes require,
    becomes `collective.scheduled`.
  }];
}

def FormExchangesPass
    : Pass<"collective-form-exchanges", "::mlir::func::FuncOp"> {
  let summary = "Sends a GPU program's small collectives over peer memory";
  let description = [{
    A collective joins a `collective.exchange` if the cost model says that peer
    memory is faster than NCCL at its typical size. The exchange comes before the
    first wait, and takes all such collectives of the group that have started by
    then.

    The pass runs on buffers. It leaves alone a function that the compiler has not
    scheduled, since its ranks might wait in different places.
  }];
}

#endif // DTENSOR_DIALECT_COLLECTIVE_TRANSFORMS_PASSES_TD
