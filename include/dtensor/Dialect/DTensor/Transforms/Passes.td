//===- Passes.td - From a global graph to a per-rank one ---*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def InsertBoundariesPass : Pass<"dtensor-insert-boundaries", "::mlir::ModuleOp"> {
  let summary = "Converts every operand and result of every planned module";
  let description = [{
    For each tensor that crosses the edge of a planned module, nested ones too:

    1. `from_local` claims its `declared` layout, unless it is a DTensor already;
    2. `redistribute` asks for its `wanted` layout, unless it is known to have it;
    3. if it is `local`, `to_local` unwraps it. Where global code goes on to use
       it, a `from_local` brings it back in the layout that it left with.

    Other values pass untouched. A setting for several leaves that one of them
    cannot have leaves that one replicated, with a remark; a setting for that
    leaf alone is an error. Parameters get their layouts, the calls are inlined
    with their paths kept in locations, and the plan is removed.

    ```mlir
    dtensor.plan #mesh { dtensor.boundary "gate" outputs <wanted [replicate] local> }
    %r:2 = dtensor.call "gate"(...) -> (tensor<4x8xf32>, tensor<4x2xi64>) {...}
    return %r#0, %r#1
    // becomes
    %0 = dtensor.redistribute %logits : tensor<4x8xf32> to #replicate
    %1 = dtensor.to_local %0 : tensor<4x8xf32, #replicate>
    %2 = dtensor.redistribute %experts : tensor<4x2xi64> to #replicate
    %3 = dtensor.to_local %2 : tensor<4x2xi64, #replicate>
    return %1, %3
    ```

    A tensor that a module computes has no layout until propagation, which drops
    its `redistribute` if the layout turns out to fit.

    The pass also settles what the caller gets, as eager hooks would: a result
    that comes from a DTensor is `dtensor.distributed`, one that comes from a
    local piece stays a piece, and any other is replicated.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect",
                           "::mlir::tensor::TensorDialect"];
}

def NormalizePass : Pass<"dtensor-normalize", "::mlir::func::FuncOp"> {
  let summary = "Spells tensor ops in ways that have sharding rules";
  let description = [{
    Elementwise ops on tensors, splat constants, `linalg.softmax` and `tensor.pad`
    become structured ops and slices, and `tensor.dim`s become expressions of the
    function's sizes. What an op needs of those sizes or of a computed offset,
    unless it always holds, becomes a check.

    ```mlir
    %y = math.exp %x : tensor<4xf32>
    // becomes
    %y = linalg.generic ... ins(%x : tensor<4xf32>) ... { math.exp ... }
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::cf::ControlFlowDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::math::MathDialect", "::mlir::tensor::TensorDialect"];
}

def PropagatePass : Pass<"dtensor-propagate", "::mlir::func::FuncOp"> {
  let summary = "Gives every tensor a layout and checks the plan's claims";
  let description = [{
    Each op takes the cheapest sharding that its rule allows, preferring those
    that move no shard. An operand in another layout gets a `redistribute`, which
    is shared with the value's other users. A reduction over a split loop becomes
    partial and stays so through linear ops. An op with no rule moves into a
    `local_map` and runs replicated, with a remark. A `from_local` whose claim is
    wrong becomes a move and a warning.

    ```mlir
    %y = linalg.matmul ins(%x, %w : tensor<4x8xf32>, tensor<8x2xf32, #shard0>) ...
    // becomes
    %0 = dtensor.redistribute %x : tensor<4x8xf32, #replicate> to #shard1
    %y = linalg.matmul ins(%0, %w : ...) ... -> tensor<4x2xf32, #partial>
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::collective::CollectiveDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def KeepRowsLocalPass : Pass<"dtensor-keep-rows-local", "::mlir::func::FuncOp"> {
  let summary = "Drops the reductions between the products of sharded experts";
  let description = [{
    A grouped product whose groups are sharded is partial, but each row has only
    one term: that of the rank with the row's group. Where the rows go on, each
    by itself, only to products of the same groups, no rank reads another's.

    It runs on the joint graph, which has all readers of a saved value.

    ```mlir
    %h = compute.grouped_matmul ins(%x, %up, %bounds ...) -> tensor<9x8xf32, #partial>
    %0 = dtensor.redistribute %h : tensor<9x8xf32, #partial> to #replicate
    %1 = linalg.tanh ins(%0 ...)
    %y = compute.grouped_matmul ins(%1, %down, %bounds ...)
    // The move becomes a local_map that passes each rank's term on as it is.
    ```
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def VerifyLayoutsPass : Pass<"dtensor-verify-layouts", "::mlir::func::FuncOp"> {
  let summary = "Checks each op's layouts against its sharding rule";
  let description = [{
    Upstream's ops verify with any mix of encodings, and their folds can change a
    layout with no move. Partitioning makes this check itself.

    ```mlir
    // error: linalg.exp cannot give (partial(sum)) from (partial(sum), ...)
    %y = linalg.exp ins(%x : tensor<4xf32, #partial>) outs(%e : tensor<4xf32, #partial>)
    ```
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def SplitBackwardPass : Pass<"dtensor-split-backward", "::mlir::ModuleOp"> {
  let summary = "Splits a joint graph into its forward and its backward";
  let description = [{
    The forward gets an extra result for each of its values that the backward
    reads. Arguments are read again, not saved, unless the forward writes them.
    Views, fills and gathers run again, so a value is saved before its gather.

    A tangent that is `dtensor.absent` is zero. What only such tangents feed is
    dropped from the backward, with its moves, and so are gradients that come out
    as zero. The forward does not depend on which are absent.

    ```mlir
    func.func @forward(%x, %dy {dtensor.tangent_of = 0}) -> (!T, !T {dtensor.gradient_of = 0}) {
      %y = linalg.exp ins(%x) ...
      %dx = linalg.mul ins(%dy, %y) ...
      return %y, %dx
    }
    // becomes
    func.func @forward(%x) -> (!T, !T) { ... return %y, %y }
    func.func @backward(%y {dtensor.saved = 1}, %dy {dtensor.tangent_of = 0}) -> ...
    ```
  }];
  let options = [
    Option<"entry", "entry", "std::string", [{""}],
           "Keep only the 'forward' or the 'backward'">,
    Option<"recompute", "recompute", "bool", "true",
           "Compute cheap values again instead of saving them">,
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];
}

def SimplifyPass : Pass<"dtensor-simplify", "::mlir::func::FuncOp"> {
  let summary = "Makes moves fewer and smaller";
  let description = [{
    Folds pairs of moves, drops those of unused values, and lets one move serve
    all users that it can. Three rewrites change the layouts that ops run in:

    - A reduction is postponed through linear ops to where it merges with
      another, shrinks, or is not needed. If that merges reductions in f32
      which are each rounded by an `arith.truncf` marked `fastmath<contract>`
      and then summed, only their sum is rounded.
    - A slice is hoisted through the ops that produce it, so layouts travel
      backward, and an all-reduce before it becomes a reduce-scatter.
    - A reduction is hoisted through linear ops to one that happens anyway.

    ```mlir
    %0 = dtensor.redistribute %a : tensor<4xf32, #partial> to #replicate
    %1 = dtensor.redistribute %b : tensor<4xf32, #partial> to #replicate
    %y = linalg.add ins(%0, %1 : ...)
    // becomes
    %0 = linalg.add ins(%a, %b : ...)
    %y = dtensor.redistribute %0 : tensor<4xf32, #partial> to #replicate
    ```
  }];
  let options = [
    Option<"postpone", "postpone-reductions", "bool", "true",
           "Postpone reductions through linear ops">,
    Option<"widen", "widen-sums", "bool", "true",
           "Round a sum of reductions once, so that they can merge">,
    Option<"hoist", "hoist-slices", "bool", "true",
           "Hoist slices through the ops that produce them">,
    Option<"share", "share-moves", "bool", "true",
           "Let one move serve all users that it can">,
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::dtensor::DTensorDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def PlanMovesPass : Pass<"dtensor-plan-moves", "::mlir::func::FuncOp"> {
  let summary = "Splits each redistribute into its cheapest steps";
  let description = [{
    Each step is local or takes one collective. The costs come from the
    `dtensor.cost_model` of the function or its module, and an independent checker
    passes the steps before they are used.

    ```mlir
    %y = dtensor.redistribute %x : tensor<8x8xf32, #partial_partial> to #shard0_replicate
    // becomes a reduce-scatter, and an all-reduce of the half that it leaves
    %0 = dtensor.redistribute %x : tensor<8x8xf32, #partial_partial> to #shard0_partial
    %y = dtensor.redistribute %0 : tensor<8x8xf32, #shard0_partial> to #shard0_replicate
    ```
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def PartitionPass : Pass<"dtensor-partition", "::mlir::func::FuncOp"> {
  let summary = "Turns a placed graph into the program that every rank runs";
  let description = [{
    Each tensor becomes this rank's piece. Even sizes stay static; a prologue
    computes the others from the rank's coordinates. `linalg.index` keeps its
    global value. Each step of a move becomes a collective and its wait, with
    uneven pieces padded, as NCCL needs equal counts. A `local_map` becomes a
    `collective.local`.

    ```mlir
    %y = dtensor.redistribute %x : tensor<8xf32, #shard0> to #replicate
    // becomes
    %f = collective.all_gather %x over ["tp"] : tensor<4xf32> -> tensor<2x4xf32>
    %0 = collective.wait %f : tensor<2x4xf32>
    %y = tensor.collapse_shape %0 [[0, 1]] : tensor<2x4xf32> into tensor<8xf32>
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::collective::CollectiveDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::scf::SCFDialect", "::mlir::tensor::TensorDialect"];
}

def ApplyPlanPass : Pass<"dtensor-apply-plan", "::mlir::ModuleOp"> {
  let summary = "Gives an exported graph another plan, or another mesh";
  let description = [{
    The entries of a JSON file replace those of the `dtensor.plan`, and
    parameters lose the layouts that they had. With
    `plan=plan.json mesh=tp=4` and `{"*.up": "colwise"}` in that file:

    ```mlir
    dtensor.plan #dtensor.mesh<tp = 2> {...}
    // becomes
    dtensor.plan #dtensor.mesh<tp = 4> {
      dtensor.boundary "*.up" parameters {weight = [shard(0)]}
          inputs <declared [replicate] wanted [replicate]>
          outputs <wanted [shard(-1)] local>
    }
    ```

    The axes of the two meshes pair up by name, or in order if all are renamed,
    and a new axis replicates. A graph with a `local_map` cannot change its mesh.

    What a file means depends on facts that the exporter leaves as lists of
    strings:

    | Attribute | On | Lists |
    | --- | --- | --- |
    | `dtensor.embeddings` | function | The modules whose inputs are indices |
    | `dtensor.transposed` | function | The modules whose weights are [inputs, outputs] |
    | `dtensor.opaque` | function | The modules whose inputs and results a saved program did not show |
    | `dtensor.input_order`, `dtensor.output_order` | call | The name at each position, if the leaves do not tell, as when one is `None` |
  }];
  let options = [
    Option<"planPath", "plan", "std::string", "",
           "A JSON file; without one the plan stays">,
    Option<"meshText", "mesh", "std::string", "",
           "Such as dp=2,tp=4; without one the mesh stays">,
    Option<"strict", "strict", "bool", "false",
           "Make a wrong declared layout an error">
  ];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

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
