//===- DTensorAttrs.td - Meshes, layouts and settings ------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_DTENSORATTRS_TD
#define DTENSOR_DIALECT_DTENSOR_IR_DTENSORATTRS_TD

include "dtensor/Dialect/DTensor/IR/DTensorBase.td"
include "mlir/IR/TensorEncoding.td"

def DTensor_MeshAttr : DTensor_Attr<"Mesh", "mesh"> {
  let summary = "A grid of ranks with named axes";
  let description = [{
    A compiled program knows only its coordinates in the mesh. Which process has
    which coordinates is decided when the program is loaded.

    ```mlir
    #dtensor.mesh<dp = 2, "tensor parallel" = 4>
    ```

    Names are distinct and not empty, and sizes are positive. There are at most
    8 axes and 2^20 ranks.
  }];
  let parameters = (ins ArrayRefParameter<"::mlir::StringAttr">:$names,
                        ArrayRefParameter<"int64_t">:$shape);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    size_t getNumAxes() const { return getShape().size(); }
    std::optional<unsigned> findAxis(::llvm::StringRef name) const;
  }];
}

def DTensor_PlacementsAttr : DTensor_Attr<"Placements", "placements"> {
  let summary = "One placement for each axis of a mesh";
  let description = [{
    | Placement | Along that axis |
    | --- | --- |
    | `replicate` | All ranks hold the same values |
    | `shard(d)` | Dimension `d` is split as `torch.chunk` splits it |
    | `shard(d, outer = 3)` | Each third of the dimension is split, as for a fused QKV |
    | `shard(d, unit = 64)` | The dimension is split between blocks of 64 |
    | `shard(d, order = 1)` | This axis splits the shards made by axes of a lower `order`, which is 0 by default |
    | `partial(sum)` | Each rank holds a term, and the value is the `sum`, `avg`, `max`, `min` or `product` of the terms |

    In a plan, a negative dimension counts from the last.

    ```mlir
    #dtensor<placements[shard(-1), partial(sum)]>
    ```
  }];
  let parameters = (ins ArrayRefParameter<"::mlir::dtensor::Placement">:$value);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def DTensor_LayoutAttr : DTensor_Attr<"Layout", "layout", [
    DeclareAttrInterfaceMethods<VerifiableTensorEncoding>]> {
  let summary = "The encoding of a placed tensor";
  let description = [{
    ```mlir
    tensor<4x8xf32, #dtensor.layout<#mesh, [shard(1)]>>
    ```

    There is one placement for each mesh axis. A sharded dimension must exist,
    and its size must be a multiple of `outer * unit`. Only a floating-point
    tensor can be `partial(avg)`.
  }];
  let parameters = (ins DTensor_MeshAttr:$mesh,
                        DTensor_PlacementsAttr:$placements);
  let assemblyFormat = "`<` $mesh `,` $placements `>`";
  let genVerifyDecl = 1;
  let builders = [
    AttrBuilderWithInferredContext<(ins "MeshAttr":$mesh,
                                        "const Layout &":$layout), [{
      return $_get(mesh.getContext(), mesh,
                   PlacementsAttr::get(mesh.getContext(),
                                       layout.toPlacements()));
    }]>
  ];
}

def DTensor_PieceAttr : DTensor_Attr<"Piece", "piece", [
    DeclareAttrInterfaceMethods<VerifiableTensorEncoding>]> {
  let summary = "The encoding of one rank's local shard of a placed tensor";
  let description = [{
    The tensor has the local shape, with `?` for a size that differs between
    ranks. Only `from_local`, `local_map` and `func.return` accept a local shard.

    ```mlir
    tensor<4x?xf32, #dtensor.piece<#dtensor.layout<#mesh, [shard(1)]>>>
    ```
  }];
  let parameters = (ins DTensor_LayoutAttr:$layout);
  let assemblyFormat = "`<` $layout `>`";
}

def DTensor_LeafAttr : DTensor_Attr<"Leaf", "leaf"> {
  let summary = "What a boundary does with one input or output of a module";
  let description = [{
    A module's inputs and outputs may be nested in tuples and dictionaries. A
    leaf is one value in that nest, as in PyTorch's pytrees.

    | Field | Meaning |
    | --- | --- |
    | `declared` | The layout that the plan says a plain tensor already has; the compiler checks it |
    | `wanted` | The layout to redistribute it to |
    | `local` | It is passed on as a plain tensor, not as a DTensor |
    | `gradient` | The layout that the plan says its gradient has |

    Each is optional, and `<>` leaves a value untouched.

    ```mlir
    #dtensor.leaf<declared [shard(1)] wanted [replicate] local gradient [partial(sum)]>
    ```
  }];
  let parameters = (ins OptionalParameter<"PlacementsAttr">:$declared,
                        OptionalParameter<"PlacementsAttr">:$wanted,
                        "bool":$local,
                        OptionalParameter<"PlacementsAttr">:$gradient);
  let hasCustomAssemblyFormat = 1;
}

def DTensor_CostModelAttr : DTensor_Attr<"CostModel", "cost_model"> {
  let summary = "The costs by which the compiler chooses layouts and collectives, and orders them";
  let description = [{
    | Field | Meaning | Default |
    | --- | --- | --- |
    | `links` | What joins the ranks of each mesh axis: `nvlink`, `pcie`, `network`, `shared_memory` or `tcp` | Hosts of 8 GPUs on NVLink, or one host of CPU ranks |
    | `latency` | Seconds to start a collective, for each mesh axis | The link's |
    | `bandwidth` | Bytes a second, for each mesh axis | The link's |
    | `peer_latency` | Seconds to start a collective over the peer memory of GPUs | 3e-6 |
    | `flops` | Arithmetic operations a second, in matmuls | The target's |
    | `f32_flops` | The same for inputs of more than 16 bits | `flops` if that is given, or else the target's |
    | `memory_bandwidth` | Bytes a second that a rank reads or writes in its own memory | The target's |
    | `overlap` | Whether a rank computes while its collectives run | The target's |
    | `memory_limit` | The most bytes in a buffer of a resharding, unless its source or target shard is larger | Less than the whole tensor |
    | `schedule_memory` | The most bytes that reordering may keep alive for longer | The target's |

    It goes on a function or its module, as `dtensor.cost_model`. The target is
    the CPU, unless `--dtensor-set-costs` has marked the module `dtensor.gpu`.

    ```mlir
    #dtensor.cost_model<latency = [2.0e-5, 5.0e-6], bandwidth = [2.5e10, 4.0e11]>
    ```

    All numbers must be finite and not negative, and rates must be positive.
  }];
  let parameters = (ins OptionalParameter<"::mlir::DenseF64ArrayAttr">:$latency,
      OptionalParameter<"::mlir::DenseF64ArrayAttr">:$bandwidth,
      OptionalParameter<"std::optional<int64_t>">:$memory_limit,
      OptionalParameter<"::mlir::FloatAttr">:$flops,
      OptionalParameter<"::mlir::BoolAttr">:$overlap,
      OptionalParameter<"std::optional<int64_t>">:$schedule_memory,
      OptionalParameter<"::mlir::ArrayAttr">:$links,
      OptionalParameter<"::mlir::FloatAttr">:$peer_latency,
      OptionalParameter<"::mlir::FloatAttr">:$f32_flops,
      OptionalParameter<"::mlir::FloatAttr">:$memory_bandwidth);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def DTensor_ReductionAttr : DTensor_Attr<"Reduction", "reduction"> {
  let summary = "`sum`, `avg`, `max`, `min` or `product`";
  let parameters = (ins "::mlir::dtensor::Reduction":$value);
  let returnType = "::mlir::dtensor::Reduction";
  let convertFromStorage = "$_self.getValue()";
  let constBuilderCall =
      "::mlir::dtensor::ReductionAttr::get($_builder.getContext(), $0)";
  let hasCustomAssemblyFormat = 1;
}

#endif // DTENSOR_DIALECT_DTENSOR_IR_DTENSORATTRS_TD
