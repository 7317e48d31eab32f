//===- Passes.td - From a global graph to a per-rank one ---*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def StripPlanPass : Pass<"dtensor-strip-plan", "::mlir::ModuleOp"> {
  let summary = "Removes the plan and all layouts, leaving the one-device graph";
  let description = [{
    What is left is the oracle for a sharded run. A `local_map` has no meaning on
    one device, so it is an error.

    ```mlir
    %y = dtensor.redistribute %x : tensor<4xf32> to #shard0
    return %y : tensor<4xf32, #shard0>
    // becomes
    return %x : tensor<4xf32>
    ```
  }];
}

#endif // DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_TD
