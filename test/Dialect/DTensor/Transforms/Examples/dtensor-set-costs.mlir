// RUN: dtensor-opt %s --dtensor-set-costs="gpu links=network,pcie" | FileCheck %s

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32>
    attributes {dtensor.mesh = #dtensor.mesh<dp = 2, tp = 4>, dtensor.cost_model = #dtensor.cost_model<overlap = false>} {
  return %x : tensor<4xf32>
}

// CHECK: module attributes {dtensor.gpu}
// CHECK: dtensor.cost_model = #dtensor.cost_model<overlap = false, links = ["network", "pcie"]>
