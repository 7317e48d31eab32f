//===- Passes.td - Saying what the compiler did ------------*- tablegen -*-===//

#ifndef DTENSOR_EXPLAIN_PASSES_TD
#define DTENSOR_EXPLAIN_PASSES_TD

include "mlir/Pass/PassBase.td"

def PrepareRemarksPass : Pass<"dtensor-prepare-remarks", "::mlir::func::FuncOp"> {
  let summary = "Has the passes after it keep what remarks need";
  let description = [{
    In a marked function, each pass that decides on a collective leaves the next
    best choice in its location. Each input and result of a module gets a probe,
    which propagation turns into a `dtensor-layout` remark. No decision changes.

    ```mlir
    func.func @forward(...) {
      %y = dtensor.call "up"(...) -> (tensor<4x8xf32>) {...}
    // becomes
    func.func @forward(...) attributes {explained_results = 1} {
      %y = dtensor.call "up"(...) -> (tensor<4x8xf32>) {...}
      %0 = tensor.cast %y {probe = ["result", "0"]} : tensor<4x8xf32> to tensor<4x8xf32>
    ```
  }];
  let dependentDialects = ["::mlir::tensor::TensorDialect"];
}

def CountUnoptimizedPass : Pass<"dtensor-count-unoptimized", "::mlir::ModuleOp"> {
  let summary = "Says how many collectives there would be with no optimization";
  let description = [{
    It runs after propagation, and partitions a copy of the module. The module
    itself stays as it is.

    ```mlir
    %0 = dtensor.redistribute %a : tensor<4xf32, #partial> to #replicate
    %1 = dtensor.redistribute %b : tensor<4xf32, #partial> to #replicate
    %2 = linalg.add ins(%0, %1 ...)
    // remark: unoptimized | Category:dtensor-unoptimized | Collectives=2, Phase=forward
    ```
  }];
  let options = [Option<"entry", "entry", "std::string", "\"\"",
                        "The half of a joint graph to count; both by default">];
}

def EmitRemarksPass : Pass<"dtensor-emit-remarks", "::mlir::ModuleOp"> {
  let summary = "Describes the finished per-rank program in remarks";
  let description = [{
    It runs on planned buffers, changes nothing, and says the mesh, the layout of
    each argument and result, each collective and fallback, and the peak memory
    of the rank with the largest pieces.

    ```mlir
    %f = collective.all_reduce <sum> %x into %y over ["tp"] for "result 0 of 'down'" ...
    // remark: collective | Category:dtensor-collective | Axis=tp, Bytes=128, Kind=all_reduce, ...
    ```
  }];
}

#endif // DTENSOR_EXPLAIN_PASSES_TD
