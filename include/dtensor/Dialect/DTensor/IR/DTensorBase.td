//===- DTensorBase.td - The dtensor dialect ----------------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_DTENSORBASE_TD
#define DTENSOR_DIALECT_DTENSOR_IR_DTENSORBASE_TD

include "mlir/IR/DialectBase.td"
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"

def DTensor_Dialect : Dialect {
  let name = "dtensor";
  let cppNamespace = "::mlir::dtensor";
  let summary = "Tensors that are spread over a mesh of ranks";
  let description = [{
    A graph in this dialect is written for one device, with global shapes. Its
    tensors are of three kinds:

    | Kind | Type | Meaning |
    | --- | --- | --- |
    | unplaced | `tensor<4x8xf32>` | A global value with no layout yet |
    | placed | `tensor<4x8xf32, #dtensor.layout<...>>` | A global value and where its elements live |
    | local shard | `tensor<4x4xf32, #dtensor.piece<...>>` | What one rank holds of a placed tensor |

    A function's arguments and results may carry these attributes:

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `dtensor.name = "x"` | both | Its name in messages and manifests |
    | `dtensor.parameter = ["head.weight"]` | argument | A parameter, with each of its paths if it is tied |
    | `dtensor.layout = #dtensor.layout<...>` | both | The layout in which the argument arrives, or in which the result must be returned |
    | `dtensor.kept = #dtensor.layout<...>` | argument | The parameter has this layout, and the caller passes a copy of it in the argument's |
    | `dtensor.distributed` | both | The caller sees a DTensor, not a plain tensor |
    | `dtensor.range = array<i64: 0, 100>` | argument | The range of its valid integers, used to generate test inputs |
    | `dtensor.writes = 2` | result | It is the new value of that argument, and has the argument's layout |
    | `dtensor.extends = 2` | result | It is that argument with more rows along dimension 0, so the two may start at the same address |
    | `dtensor.state` | result | The caller only keeps it to pass it to a later call, so it stays sharded |
    | `dtensor.global = tensor<4x8xf32, #dtensor.layout<...>>` | both | After partitioning, the global tensor that it is a shard of |

    Symbolic sizes are `index` arguments after all others, and every `?` is an
    expression of them:

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `dtensor.range = array<i64: 1, 4096>` | size | The program is valid for every size in `[low, high)` |
    | `dtensor.typical = 12` | size | The value for which costs are estimated |
    | `dtensor.shape = affine_map<()[s0] -> (s0 + 1, 8)>` | both | The global shape of a tensor with a `?` |
    | `dtensor.minima = [affine_map<()[s0] -> (s0, 128)>]` | function | Further symbols for shapes: each map defines one, as the minimum of its two results |

    A joint graph holds both the forward and the backward pass. Its tangents
    (the gradients of its results) come after all other tensor arguments, and
    the gradients that it computes come after all other results:

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `dtensor.tangent_of = 0` | argument | The gradient that arrives for that result |
    | `dtensor.absent` | tangent | Autograd passed no gradient for that result, so it counts as zero |
    | `dtensor.gradient_of = 1` | result | The gradient of that argument |
    | `dtensor.primal = 1` | argument | After splitting, this argument of the backward is that argument of the forward |
    | `dtensor.saved = 3` | both | After splitting, it is that result of the forward, saved for the backward |

    `--dtensor-split-backward` marks the backward function `dtensor.backward`.

    Once its boundaries are inserted, a function names its mesh in
    `dtensor.mesh`, and `dtensor.strict` makes a wrong declared layout an error.
    `dtensor.reduce_dtype`, on a function or its module, is the narrowest type in
    which sums are sent between ranks. `dtensor.per_rank` marks a function that
    has been partitioned. A module's `dtensor.format` is the version of the
    format that it was saved in.
  }];
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
  let hasRegionResultAttrVerify = 1;
  let extraClassDeclaration = [{
    void registerAttributes();
  }];
}

class DTensor_Attr<string name, string attrMnemonic, list<Trait> traits = []>
    : AttrDef<DTensor_Dialect, name, traits> {
  let mnemonic = attrMnemonic;
}

#endif // DTENSOR_DIALECT_DTENSOR_IR_DTENSORBASE_TD
