//===- ShardingRule.td - How an op may be split ------------*- tablegen -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_SHARDINGRULE_TD
#define DTENSOR_DIALECT_DTENSOR_IR_SHARDINGRULE_TD

include "mlir/IR/OpBase.td"

def ShardingRuleOpInterface : OpInterface<"ShardingRuleOpInterface"> {
  let cppNamespace = "::mlir::dtensor";
  let description = [{
    An op that says how it may be split. The rules of linalg's ops and of
    tensor's views are derived and need no interface. Partitioning clones the op
    with each tensor replaced by this rank's piece.
  }];
  let methods = [
    InterfaceMethod<"The op's factors and how its tensors are made of them.",
                    "::mlir::dtensor::ShardingRule", "getShardingRule">,
  ];
}

#endif // DTENSOR_DIALECT_DTENSOR_IR_SHARDINGRULE_TD
