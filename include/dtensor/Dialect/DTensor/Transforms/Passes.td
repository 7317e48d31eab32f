//===- Passes.td - From a global graph to a per-rank one ---*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_TD
#define DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def InsertBoundariesPass : Pass<"dtensor-insert-boundaries", "::mlir::ModuleOp"> {
  let summary =
      "Applies the plan to every input and result of every planned module";
  let description = [{
    Each tensor that enters or leaves a planned module, nested modules included,
    goes through three steps:

    1. `from_local` gives it its `declared` layout, unless it is already a
       DTensor.
    2. `redistribute` converts it to its `wanted` layout, unless it is known to
       have that layout.
    3. If it is marked `local`, `to_local` unwraps it. If code on global tensors
       then uses it, a `from_local` wraps it again in the same layout.

    Values that are not tensors pass through. If one setting covers several
    tensors and one of them cannot have it, that tensor is replicated, with a
    remark. If the setting names that tensor alone, it is an error. Parameters
    get their layouts, the calls are inlined with their module paths kept in
    locations, and the plan is removed.

    A tensor that a module computes has no layout until propagation, which drops
    its `redistribute` if the layout turns out to match.

    The pass also decides what the caller gets, as PyTorch's eager hooks would.
    A result that comes from a DTensor is `dtensor.distributed`, one that comes
    from a local tensor stays local, and any other is replicated.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect",
                           "::mlir::tensor::TensorDialect"];
}

def SetCostsPass : Pass<"dtensor-set-costs", "::mlir::ModuleOp"> {
  let summary = "Tells the cost model which machine the graph will run on";
  let description = [{
    Marks the module `dtensor.gpu` if it is compiled for a GPU, and
    `dtensor.no_peers` if its collectives may not use peer memory. All later
    passes take their default costs from those marks.

    The fields in `file`, and then `links`, replace those of the
    `dtensor.cost_model` of each function that has a mesh.
  }];
  let options = [
    Option<"isForGpu", "gpu", "bool", "false", "The target is a GPU">,
    Option<"hasPeers", "peers", "bool", "true",
           "Small collectives may use the peer memory of GPUs">,
    Option<"file", "file", "std::string", "\"\"",
           "A cost model in JSON, as 'python -m dtensor_mlir measure' writes it">,
    ListOption<"links", "links", "std::string",
               "The link of each mesh axis, or one link for all">,
  ];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def NormalizePass : Pass<"dtensor-normalize", "::mlir::func::FuncOp"> {
  let summary = "Rewrites tensor ops into ones that have sharding rules";
  let description = [{
    Elementwise ops on tensors, splat constants, `linalg.softmax` and
    `tensor.pad` become structured ops and slices. Each `tensor.dim` becomes an
    expression of the function's symbolic sizes. If an op is valid only for some
    values of those sizes or of a computed offset, a runtime check is added.

    A matmul, a reduction or a scatter that sums bf16 or f16 values is changed
    to accumulate in f32, and to round its result once. Unused ops that are
    marked `dtensor.recomputation`, or that depend on such ops, are erased.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::cf::ControlFlowDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::math::MathDialect", "::mlir::tensor::TensorDialect"];
}

def ReshardWeightsPass : Pass<"dtensor-reshard-weights", "::mlir::func::FuncOp"> {
  let summary = "Redistributes weights whose shards would cut through heads";
  let description = [{
    The pass follows each parameter's sharded dimension through the ops that
    share it. If an op cannot take those shards, as when a shard ends inside an
    attention head, it looks for a layout that all of the ops can take:

    - Other shard boundaries, such as whole heads for each rank.
    - A replicated weight, such as that of a single key head.
    - Key heads that are repeated, so that there is one for each rank. Their
      gradients are summed.

    It redistributes the parameters to that layout, and changes the plan's
    boundaries between them to match, if the cost model finds that cheaper than
    redistributing activations. Arguments and gradients keep their layouts.

    With `keep`, a graph that has no backward instead takes those parameters in
    the new layouts, marked `dtensor.kept`. Its caller must redistribute them,
    and do so again whenever they change.
  }];
  let options = [
    Option<"keep", "keep", "bool", "false",
           "Let the caller keep the redistributed weights between runs">,
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::collective::CollectiveDialect",
      "::mlir::dtensor::DTensorDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def PropagatePass : Pass<"dtensor-propagate", "::mlir::func::FuncOp"> {
  let summary =
      "Infers a layout for every tensor, and checks the declared ones";
  let description = [{
    Each op takes the cheapest sharding that its rule allows, preferring one
    that reshards no sharded operand. An operand in another layout gets a
    `redistribute`, which the value's other users share. A reduction over a
    sharded loop gives a partial result, which stays partial through linear ops.
    It is reduced before a multiplication whose other operand may be huge or
    infinite, as a matmul's may, and before arithmetic on f16 terms.

    An op with no sharding rule is wrapped in a `local_map` and runs replicated,
    with a remark. If a `from_local` declares a layout that its operand does not
    have, it becomes a `redistribute`, with a warning.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::collective::CollectiveDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def PropagateRegionsPass
    : Pass<"dtensor-propagate-regions", "::mlir::ModuleOp"> {
  let summary = "Propagates layouts in a function that has loops or branches";
  let description = [{
    It does the work of `--dtensor-propagate`, which leaves such functions and
    their region functions alone. A region gets the values from outside it in the
    layouts that they have.

    Each tensor that a loop carries gets the layout with which the whole loop
    communicates least, among its initial one and those that the body suggests.
    A redistribute that is the same in every iteration moves before the loop.
    Each result of a branch gets the cheaper of its two sides' layouts. Scalars,
    and so all conditions, are the same on every rank.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::collective::CollectiveDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def ShardConstantsPass : Pass<"dtensor-shard-constants", "::mlir::ModuleOp"> {
  let summary = "Shards a constant weight of which each rank uses only a shard";
  let description = [{
    If every use of a `dtensor.constant` argument slices it to the same layout,
    the argument gets that layout. The uses may be in loops and branches.
  }];
}

def KeepRowsLocalPass : Pass<"dtensor-keep-rows-local", "::mlir::func::FuncOp"> {
  let summary = "Drops the all-reduces between the matmuls of sharded experts";
  let description = [{
    When the groups of a grouped matmul are sharded, its result is partial. But
    each row is nonzero on only one rank, the one that has the row's group. If
    the rows then pass through row-wise ops only into matmuls with the same
    groups, no rank reads another's rows. The reduction becomes a `local_map`
    that passes each rank's values on unchanged.

    If the reduced rows have several readers that each lead to a smaller sum, as
    the weighted sum and its gradient do, each gets a reduction of its own.
    `--dtensor-simplify` then postpones those, so that a row is sent for each
    token, and not for each expert that it visits.

    The pass runs on the joint graph, where it can see every reader of a value
    that the forward saves.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def MergeLowRankSumsPass
    : Pass<"dtensor-merge-low-rank-sums", "::mlir::func::FuncOp"> {
  let summary = "Lets a low-rank branch share the reduction of the matmul beside it";
  let description = [{
    A branch such as LoRA's has a partial sum in its middle, at most 256 wide,
    which only matmuls read. The pass moves the reduction after those matmuls,
    if each leads to a parameter's gradient or is added to a sum that is reduced
    anyway. `--dtensor-simplify` then merges the two reductions. A cast on the
    way may round each term, if the other sum's terms have its type.

    In a forward, the matmul's other operand must be a parameter, and the
    program checks that it is not huge or infinite. A gradient is not checked,
    and may be NaN where it would be infinite.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::cf::ControlFlowDialect", "::mlir::dtensor::DTensorDialect",
      "::mlir::linalg::LinalgDialect", "::mlir::math::MathDialect",
      "::mlir::tensor::TensorDialect"];
}

def PrepareLossesPass : Pass<"dtensor-prepare-losses", "::mlir::func::FuncOp"> {
  let summary = "Frees a large loss from needing all its logits at once";
  let description = [{
    A head is a matmul whose result, the logits, goes into a softmax. The pass
    follows the logits forward and backward through every op that treats the
    tokens independently. If there are at least 2^24 logits, and enough tokens
    for two chunks, it marks the matmul for `--dtensor-chunk-losses`, and:

    - Those ops keep the matmul's layout, even if the plan gathers the logits.
    - If the gradient that reaches them is one number, the forward computes the
      head's gradients as if it were 1, and the backward scales them. Otherwise,
      and in f16, the backward computes the logits again.
    - Logits that are a `dtensor.deferrable` result become `dtensor.deferred`,
      and their tangent counts as zero.

    A head whose logits are returned in any other way is left alone.
  }];
  let options = [
    Option<"defer", "defer", "bool", "true", "Defer results where allowed">,
    Option<"tokensPerChunk", "tokens-per-chunk", "int64_t", "0",
           "Chunk every head, with this many tokens; 0 to choose by size">,
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::dtensor::DTensorDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def ShardSequencesPass
    : Pass<"dtensor-shard-sequences", "::mlir::func::FuncOp"> {
  let summary = "Runs the ops between two sharded matmuls on a rank's own rows";
  let description = [{
    This is sequence parallelism. After an all-reduce, every rank repeats the
    same norms, residuals and dropouts. Where the cost model says that it is
    faster, the all-reduce becomes a reduce-scatter, those ops run on a shard of
    the rows, and an all-gather serves the ops that need all rows. A sum over
    the rows, such as a norm's weight gradient, gets an all-reduce.

    The rows are all dimensions of the reduced tensor but the last. They are
    flattened into one, so that each rank's shard is contiguous for any batch.
    Arguments, results and the operands of a `local_map` keep their layouts.

    The pass runs on the joint graph, so the forward saves only shards. If it
    finds anything to shard, it first runs `--dtensor-simplify` with the options
    below, to see which all-reduces remain.
  }];
  let options = [
    Option<"postpone", "postpone-reductions", "bool", "true",
           "As for --dtensor-simplify">,
    Option<"widen", "widen-sums", "bool", "true", "As for --dtensor-simplify">,
    Option<"hoist", "hoist-slices", "bool", "true",
           "As for --dtensor-simplify">,
    Option<"share", "share-moves", "bool", "true", "As for --dtensor-simplify">,
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::dtensor::DTensorDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def ChunkLossesPass : Pass<"dtensor-chunk-losses", "::mlir::func::FuncOp"> {
  let summary = "Runs a head and its loss on some of the tokens at a time";
  let description = [{
    In a per-rank function, the ops around a matmul that is marked `chunks = n`
    are repeated for `n` chunks of the rank's tokens. So are the all-reduces of
    each token's maximum and sum. Sums over the tokens, such as the weight's
    gradient, accumulate from chunk to chunk. With symbolic sizes `n` is still
    fixed, and the last chunks may be empty.
  }];
  let options = [
    Option<"isForGpu", "gpu", "bool", "false",
           "Accumulate a bf16 weight's gradient in bf16, as cuBLASLt can">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::collective::CollectiveDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def VerifyLayoutsPass : Pass<"dtensor-verify-layouts", "::mlir::func::FuncOp"> {
  let summary = "Checks each op's layouts against its sharding rule";
  let description = [{
    Upstream's verifiers accept any mix of tensor encodings, and upstream's
    folds can change a layout without a `redistribute`. This pass finds such
    ops. `--dtensor-partition` makes the same check.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def SplitBackwardPass : Pass<"dtensor-split-backward", "::mlir::ModuleOp"> {
  let summary = "Splits a joint graph into its forward and its backward";
  let description = [{
    The forward gets an extra result for each of its values that the backward
    reads. Arguments are passed to the backward again instead of being saved,
    unless the forward writes them. Views, fills and gathers are recomputed, so
    a value is saved in its smaller, sharded layout.

    A tangent marked `dtensor.absent` is zero. The backward drops the ops that
    depend only on such tangents, redistributions included, and the gradients
    that are then zero. The forward is the same whichever tangents are absent.

    A result marked `dtensor.deferred` is left to the entry `deferred`, which
    takes saved values and arguments as the backward does. The forward marks
    those, and returns the result with one more dimension, of size 0.
  }];
  let options = [
    Option<"entry", "entry", "std::string", [{""}],
           "Keep only the 'forward', the 'backward' or the 'deferred' results">,
    Option<"recompute", "recompute", "bool", "true",
           "Recompute cheap values instead of saving them">,
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];
}

def SimplifyPass : Pass<"dtensor-simplify", "::mlir::func::FuncOp"> {
  let summary = "Makes redistributions fewer and smaller";
  let description = [{
    Folds consecutive redistributions, drops those of unused values, and shares
    one among all the users that it can serve. Three more rewrites change the
    layouts that ops run in:

    - A reduction is postponed through linear ops to where it merges with
      another, gets smaller, or is not needed. If several f32 reductions are
      each rounded to bf16 by an `arith.truncf` marked `fastmath<contract>` and
      then added, they merge too, and only their sum is rounded. A rounding to
      f16 stays, because it may overflow.
    - A slice is hoisted through the ops that produce its operand. Layouts thus
      propagate backward, and an all-reduce before a slice becomes a
      reduce-scatter.
    - A reduction is hoisted through linear ops if an earlier one can then
      replace it.
  }];
  let options = [
    Option<"postpone", "postpone-reductions", "bool", "true",
           "Postpone reductions through linear ops">,
    Option<"widen", "widen-sums", "bool", "true",
           "Round a sum of reductions once, so that they can merge">,
    Option<"hoist", "hoist-slices", "bool", "true",
           "Hoist slices through the ops that produce them">,
    Option<"share", "share-moves", "bool", "true",
           "Share one redistribution among all the users that it can serve">,
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::dtensor::DTensorDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::tensor::TensorDialect"];
}

def PlanMovesPass : Pass<"dtensor-plan-moves", "::mlir::func::FuncOp"> {
  let summary = "Splits each redistribute into its cheapest sequence of steps";
  let description = [{
    Each step is local or takes one collective. The costs come from the
    `dtensor.cost_model` of the function or its module. An independent checker
    verifies the steps before they are used.
  }];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def PartitionPass : Pass<"dtensor-partition", "::mlir::func::FuncOp"> {
  let summary =
      "Turns a graph with layouts into the program that every rank runs";
  let description = [{
    Each tensor becomes the rank's shard. The sizes of even shards stay static,
    and a prologue computes the others from the rank's coordinates.
    `linalg.index` keeps its global value. Each step of a redistribution becomes
    a collective and its wait. Uneven shards are padded, since NCCL needs equal
    counts. A `local_map` becomes a `collective.local`.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
      "::mlir::collective::CollectiveDialect", "::mlir::linalg::LinalgDialect",
      "::mlir::scf::SCFDialect", "::mlir::tensor::TensorDialect"];
}

def ApplyPlanPass : Pass<"dtensor-apply-plan", "::mlir::ModuleOp"> {
  let summary = "Gives an exported graph another plan, or another mesh";
  let description = [{
    The entries of a JSON plan file replace those of the `dtensor.plan`, and
    parameters lose the layouts that they had.

    The axes of the old and the new mesh are matched by name, or in order if all
    are renamed. Tensors are replicated along a new axis. A graph with a
    `local_map` cannot change its mesh.

    To interpret a plan file, the pass needs facts about the model, which the
    exporter records as lists of strings:

    | Attribute | On | Lists |
    | --- | --- | --- |
    | `dtensor.embeddings` | function | The modules whose inputs are indices |
    | `dtensor.transposed` | function | The modules whose weights are [inputs, outputs] |
    | `dtensor.opaque` | function | The modules whose inputs and results a saved program did not record |
    | `dtensor.input_order`, `dtensor.output_order` | call | The name at each position, if the call's tensors do not determine it, as when an argument is `None` |
  }];
  let options = [
    Option<"planPath", "plan", "std::string", "",
           "A JSON plan file; by default the plan is kept">,
    Option<"meshText", "mesh", "std::string", "",
           "A mesh such as dp=2,tp=4; by default the mesh is kept">,
    Option<"strict", "strict", "bool", "false",
           "Make a wrong declared layout an error">
  ];
  let dependentDialects = ["::mlir::dtensor::DTensorDialect"];
}

def AutoPlanPass : Pass<"dtensor-auto-plan", "::mlir::ModuleOp"> {
  let summary = "Finds the plan with the least estimated step time";
  let description = [{
    Chooses layouts for the parameters, and for the inputs and results of module
    calls, and adds them to the graph's `dtensor.plan`. A module that has an
    entry keeps it, and gets no other. The model still takes and returns whole
    tensors, unless it has an entry itself.

    The step includes the backward if the graph has one. Its costs are those of
    `--dtensor-estimate-plan`, so run `--dtensor-set-costs=gpu` first to plan for
    GPUs. If no plan fits in `memory-limit`, the error gives the least limit that
    would do. The result depends only on the graph and the options.

    The graph must be the only public function, and have no `func.call`, loop or
    branch. Its parameters are the arguments that are marked `dtensor.parameter`.
    If it has no call with the path `""`, its results are marked as replicated.
  }];
  let options = [
    Option<"memoryLimit", "memory-limit", "int64_t", "0",
           "The most bytes that a rank may hold; 0 for no limit">,
    Option<"mayGiveShards", "local-shards", "bool", "true",
           "Allow styles such as 'colwise', whose outputs are local shards">,
    Option<"output", "output", "std::string", "",
           "Also write the new entries to this plan file">
  ];
}

def EstimatePlanPass : Pass<"dtensor-estimate-plan", "::mlir::ModuleOp"> {
  let summary = "Says in a remark what time and memory a graph's plan would take";
  let description = [{
    This is the estimate that `--dtensor-auto-plan` minimizes. It propagates
    the plan through the forward, and adds up the cost model's times for the
    ops and the collectives. Their gradients are taken to be split as they are.
    It leaves out launches and overlap, so it compares plans better than it
    predicts a step.

    The memory is that of the arguments, the results, and the results of
    matmuls, convolutions and attention. A trained parameter counts four times:
    with its gradient and an optimizer's two moments. If a joint graph returns a
    scalar loss, its other results are taken to be unread.
  }];
}

def StripPlanPass : Pass<"dtensor-strip-plan", "::mlir::ModuleOp"> {
  let summary =
      "Removes the plan and all layouts, leaving the single-device graph";
  let description = [{
    The result is the reference that a sharded run is compared with. A
    `local_map` has no meaning on one device, so it is an error.
  }];
}

#endif // DTENSOR_DIALECT_DTENSOR_TRANSFORMS_PASSES_TD
