//===- Passes.td - When collectives run, and in what pieces *- tablegen -*-===//

#ifndef DTENSOR_DIALECT_COLLECTIVE_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_COLLECTIVE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class SchedulePass<string name> : Pass<name, "::mlir::func::FuncOp"> {
  let options = [
    Option<"isForGpu", "gpu", "bool", "false",
           "Take a GPU's costs for what 'dtensor.cost_model' leaves out">,
  ];
}

def BucketPass : SchedulePass<"collective-bucket"> {
  let summary = "Sends small tensors together";
  let description = [{
    Collectives of one kind, group and element type, whose time is mostly
    latency, become one. It runs where the last of them did. Only light ops, such as
    views and casts, are postponed for it: no product or other collective starts
    later than before.

    ```mlir
    %f = collective.all_reduce <sum> %a over ["tp"] : tensor<8xf32> -> tensor<8xf32>
    %g = collective.all_reduce <sum> %b over ["tp"] : tensor<4xf32> -> tensor<4xf32>
    // becomes
    %0 = tensor.concat dim(0) %a, %b : (tensor<8xf32>, tensor<4xf32>) -> tensor<12xf32>
    %f = collective.all_reduce <sum> %0 over ["tp"] : tensor<12xf32> -> tensor<12xf32>
    ```
  }];
  let dependentDialects = ["::mlir::tensor::TensorDialect"];
}

def OverlapPass : SchedulePass<"collective-overlap"> {
  let summary = "Starts collectives early and waits for them late";
  let description = [{
    Work that a collective neither needs nor feeds goes between its start and its
    wait, until that hides it or the cost model's `schedule_memory` is spent.
    Collectives keep their order.

    ```mlir
    %dx = linalg.matmul ...
    %dw = linalg.matmul ...
    %f = collective.all_reduce <sum> %dx ...
    %y = collective.wait %f ...
    // becomes
    %dx = linalg.matmul ...
    %f = collective.all_reduce <sum> %dx ...
    %dw = linalg.matmul ...
    %y = collective.wait %f ...
    ```
  }];
}

def ChunkPass : SchedulePass<"collective-chunk"> {
  let summary = "Overlaps a product with its own gather or reduce-scatter";
  let description = [{
    Where no other work hides an all-gather before products, or a reduce-scatter
    after one, both are split into 2, 4 or 8 chunks if the cost model says that
    it pays. One chunk travels while another is multiplied.

    ```mlir
    %f = collective.all_gather %x ...
    %0 = collective.wait %f ...
    %y = linalg.matmul ins(%0, %w ...)
    // becomes
    %f0 = collective.all_gather %x0 ...
    %0 = collective.wait %f0 ...
    %f1 = collective.all_gather %x1 ...
    %y0 = linalg.matmul ins(%0, %w ...)
    %1 = collective.wait %f1 ...
    %y1 = linalg.matmul ins(%1, %w ...)
    %y = tensor.concat ... %y0, %y1
    ```
  }];
  let dependentDialects = ["::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def FinishSchedulePass
    : Pass<"collective-finish-schedule", "::mlir::func::FuncOp"> {
  let summary = "Inlines each `collective.local`, once the schedule is fixed";
  let description = [{
    The function may now differ by rank, so its `collective.uniform`, which the
    other passes require, becomes `collective.scheduled`.

    ```mlir
    %y = collective.local %x : (tensor<8xf32>) -> tensor<8xf32> {
    ^bb0(%a: tensor<8xf32>):
      %0 = math.exp %a : tensor<8xf32>
      collective.yield %0 : tensor<8xf32>
    }
    // becomes
    %y = math.exp %x : tensor<8xf32>
    ```
  }];
}

#endif // DTENSOR_DIALECT_COLLECTIVE_TRANSFORMS_PASSES_TD
