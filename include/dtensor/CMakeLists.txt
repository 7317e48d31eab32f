dtensor_tablegen(Dialect/DTensor/IR/DTensorOps.td
  Dialect/DTensor/IR/DTensorDialect.h.inc "-gen-dialect-decls"
  Dialect/DTensor/IR/DTensorDialect.cpp.inc "-gen-dialect-defs"
  Dialect/DTensor/IR/DTensorAttrs.h.inc "-gen-attrdef-decls -attrdefs-dialect=dtensor"
  Dialect/DTensor/IR/DTensorAttrs.cpp.inc "-gen-attrdef-defs -attrdefs-dialect=dtensor"
  Dialect/DTensor/IR/DTensorOps.h.inc "-gen-op-decls"
  Dialect/DTensor/IR/DTensorOps.cpp.inc "-gen-op-defs")

dtensor_tablegen(Dialect/Collective/IR/CollectiveOps.td
  Dialect/Collective/IR/CollectiveDialect.h.inc "-gen-dialect-decls -dialect=collective"
  Dialect/Collective/IR/CollectiveDialect.cpp.inc "-gen-dialect-defs -dialect=collective"
  Dialect/Collective/IR/CollectiveTypes.h.inc "-gen-typedef-decls -typedefs-dialect=collective"
  Dialect/Collective/IR/CollectiveTypes.cpp.inc "-gen-typedef-defs -typedefs-dialect=collective"
  Dialect/Collective/IR/CollectiveInterfaces.h.inc "-gen-op-interface-decls"
  Dialect/Collective/IR/CollectiveInterfaces.cpp.inc "-gen-op-interface-defs"
  Dialect/Collective/IR/CollectiveOps.h.inc "-gen-op-decls"
  Dialect/Collective/IR/CollectiveOps.cpp.inc "-gen-op-defs")

dtensor_tablegen(Dialect/Compute/IR/ComputeOps.td
  Dialect/Compute/IR/ComputeDialect.h.inc "-gen-dialect-decls -dialect=compute"
  Dialect/Compute/IR/ComputeDialect.cpp.inc "-gen-dialect-defs -dialect=compute"
  Dialect/Compute/IR/ComputeOps.h.inc "-gen-op-decls"
  Dialect/Compute/IR/ComputeOps.cpp.inc "-gen-op-defs")

dtensor_tablegen(Dialect/Flow/IR/FlowOps.td
  Dialect/Flow/IR/FlowDialect.h.inc "-gen-dialect-decls -dialect=flow"
  Dialect/Flow/IR/FlowDialect.cpp.inc "-gen-dialect-defs -dialect=flow"
  Dialect/Flow/IR/FlowOps.h.inc "-gen-op-decls"
  Dialect/Flow/IR/FlowOps.cpp.inc "-gen-op-defs")

dtensor_tablegen(Dialect/Flow/Transforms/Passes.td
  Dialect/Flow/Transforms/Passes.h.inc "-gen-pass-decls -name Flow")

dtensor_tablegen(Dialect/DTensor/Import/Passes.td
  Dialect/DTensor/Import/Passes.h.inc "-gen-pass-decls -name Import")

dtensor_tablegen(Dialect/DTensor/Transforms/Passes.td
  Dialect/DTensor/Transforms/Passes.h.inc "-gen-pass-decls -name Sharding")

dtensor_tablegen(Dialect/Collective/Transforms/Passes.td
  Dialect/Collective/Transforms/Passes.h.inc "-gen-pass-decls -name Schedule")

dtensor_tablegen(Dialect/Compute/Transforms/Passes.td
  Dialect/Compute/Transforms/Passes.h.inc "-gen-pass-decls -name Buffer")

dtensor_tablegen(Dialect/Kernel/IR/KernelOps.td
  Dialect/Kernel/IR/KernelDialect.h.inc "-gen-dialect-decls -dialect=kernel"
  Dialect/Kernel/IR/KernelDialect.cpp.inc "-gen-dialect-defs -dialect=kernel"
  Dialect/Kernel/IR/KernelEnums.h.inc "-gen-enum-decls"
  Dialect/Kernel/IR/KernelEnums.cpp.inc "-gen-enum-defs"
  Dialect/Kernel/IR/KernelAttrs.h.inc "-gen-attrdef-decls -attrdefs-dialect=kernel"
  Dialect/Kernel/IR/KernelAttrs.cpp.inc "-gen-attrdef-defs -attrdefs-dialect=kernel"
  Dialect/Kernel/IR/KernelOps.h.inc "-gen-op-decls"
  Dialect/Kernel/IR/KernelOps.cpp.inc "-gen-op-defs")

dtensor_tablegen(Dialect/Kernel/Transforms/Passes.td
  Dialect/Kernel/Transforms/Passes.h.inc "-gen-pass-decls -name Kernel")

dtensor_tablegen(Dialect/Program/IR/ProgramOps.td
  Dialect/Program/IR/ProgramDialect.h.inc "-gen-dialect-decls -dialect=program"
  Dialect/Program/IR/ProgramDialect.cpp.inc "-gen-dialect-defs -dialect=program"
  Dialect/Program/IR/ProgramOps.h.inc "-gen-op-decls"
  Dialect/Program/IR/ProgramOps.cpp.inc "-gen-op-defs")

dtensor_tablegen(Explain/Passes.td
  Explain/Passes.h.inc "-gen-pass-decls -name Explain")

dtensor_tablegen(Conversion/Passes.td
  Conversion/Passes.h.inc "-gen-pass-decls -name Codegen")

dtensor_tablegen(Dialect/DTensor/IR/ShardingRule.td
  Dialect/DTensor/IR/ShardingRule.h.inc "-gen-op-interface-decls"
  Dialect/DTensor/IR/ShardingRule.cpp.inc "-gen-op-interface-defs")
