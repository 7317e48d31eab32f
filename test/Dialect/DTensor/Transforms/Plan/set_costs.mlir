// A file's fields replace the graph's. It may name other axes, and leave out one of a single rank.
// RUN: echo '{"latency": {"pp": 9, "tp": 2, "dp": 1}, "bandwidth": 4, "flops": 8, "overlap": null}' > %t.json
// RUN: dtensor-opt %s --dtensor-set-costs=file=%t.json | FileCheck %s --check-prefix=FILE
// FILE: cost_model<latency = [1.000000e+00, 1.000000e+00, 2.000000e+00], bandwidth = [4.000000e+00, 4.000000e+00, 4.000000e+00],
// FILE-SAME: flops = 8.000000e+00 : f64, schedule_memory = 64>

// The target and the links choose the steps. With no links, `dp` spans hosts of 8 GPUs.
// RUN: dtensor-opt %s --dtensor-spmd=gpu | FileCheck %s --check-prefix=HOSTS
// HOSTS: collective.reduce_scatter {{.*}} over ["tp"]
// HOSTS: collective.all_reduce {{.*}} over ["dp"]
// HOSTS: collective.all_gather {{.*}} over ["tp"]
// RUN: dtensor-opt %s --dtensor-set-costs=links=nvlink --dtensor-spmd=gpu | FileCheck %s --check-prefix=NVLINK
// NVLINK-NOT: collective.reduce_scatter
// NVLINK: collective.all_reduce {{.*}} over ["dp", "tp"]

// RUN: not dtensor-opt %s --dtensor-set-costs=links=pcie,pcie 2>&1 | FileCheck %s --check-prefix=COUNT
// COUNT: error: 'links' has 2 item(s), and needs one for each axis of #dtensor.mesh<dp = 2, cp = 1, tp = 8>
// RUN: not dtensor-opt %s --dtensor-set-costs=links=usb 2>&1 | FileCheck %s --check-prefix=LINK
// LINK: error: 'links': expected one of nvlink, pcie, network, shared_memory, tcp, not "usb"
// RUN: echo '{"latency": {"tp": 2}}' > %t.json
// RUN: not dtensor-opt %s --dtensor-set-costs=file=%t.json 2>&1 | FileCheck %s --check-prefix=AXIS
// AXIS: .json:1:2: error: 'latency' has nothing for the axis 'dp'

#mesh = #dtensor.mesh<dp = 2, cp = 1, tp = 8>
#terms = #dtensor.layout<#mesh, [partial(sum), replicate, partial(sum)]>
#whole = #dtensor.layout<#mesh, [replicate, replicate, replicate]>
func.func @main(%x: tensor<4096x4096xf32, #terms>) -> tensor<4096x4096xf32, #whole>
    attributes {dtensor.cost_model = #dtensor.cost_model<flops = 1.0, f32_flops = 2.0, schedule_memory = 64>} {
  %y = dtensor.redistribute %x : tensor<4096x4096xf32, #terms> to #whole
  return %y : tensor<4096x4096xf32, #whole>
}
