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
    | piece | `tensor<4x4xf32, #dtensor.piece<...>>` | What one rank holds of a placed tensor |

    A function's arguments and results may carry these attributes:

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `dtensor.name = "x"` | both | Its name in messages and manifests |
    | `dtensor.parameter = ["head.weight"]` | argument | A parameter, with each of its paths if it is tied |
    | `dtensor.layout = #dtensor.layout<...>` | both | The layout that it arrives or must leave in |
    | `dtensor.distributed` | both | The caller sees a DTensor, not a plain tensor |
    | `dtensor.range = array<i64: 0, 100>` | argument | Valid integers, for generated inputs |
    | `dtensor.writes = 2` | result | The new value of that argument, in its layout |
    | `dtensor.extends = 2` | result | That argument with more rows along dimension 0, so it may begin at the same address |
    | `dtensor.state` | result | The caller only keeps it, to pass it back, so it stays sharded |
    | `dtensor.global = tensor<4x8xf32, #dtensor.layout<...>>` | both | After partitioning, the tensor that it is a piece of |

    Symbolic sizes are `index` arguments after all others, and every `?` is an
    expression of them:

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `dtensor.range = array<i64: 1, 4096>` | size | The program is right for all of `[low, high)` |
    | `dtensor.typical = 12` | size | The value that costs are reckoned for |
    | `dtensor.shape = affine_map<()[s0] -> (s0 + 1, 8)>` | both | The global shape of a tensor with a `?` |
    | `dtensor.minima = [affine_map<()[s0] -> (s0, 128)>]` | function | Further symbols for shapes, each the lesser of its two results |

    A joint graph also holds its backward pass. Its tangents come after all other
    tensors, and its gradients after all other results:

    | Attribute | On | Meaning |
    | --- | --- | --- |
    | `dtensor.tangent_of = 0` | argument | The gradient that arrives for that result |
    | `dtensor.absent` | tangent | It has not arrived |
    | `dtensor.gradient_of = 1` | result | The gradient of that argument |
    | `dtensor.primal = 1` | argument | After splitting, that argument of the forward |
    | `dtensor.saved = 3` | both | After splitting, that result of the forward, which the backward takes |

    Splitting marks the second function `dtensor.backward`.

    Once its boundaries are inserted, a function names its mesh in
    `dtensor.mesh`, and `dtensor.strict` makes a wrong claim an error.
    `dtensor.reduce_dtype`, on it or on its module, is the type that sums are sent in.
    `dtensor.per_rank` marks a function that has been partitioned. A module's
    `dtensor.format` is the version of the format that it was saved in.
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
