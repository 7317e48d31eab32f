// RUN: dtensor-opt %s --dtensor-explain -o /dev/null --remarks-filter='dtensor-(layout|axis|memory)' 2>&1 \
// RUN:   | FileCheck %s --implicit-check-not=remark:
// RUN: dtensor-opt %s --dtensor-explain -o /dev/null 2>&1 | FileCheck %s --check-prefix=ALL
// RUN: dtensor-opt %s --dtensor-spmd -o /dev/null 2>&1 | count 0
// RUN: dtensor-opt %s --dtensor-explain -o /dev/null --remarks-filter=dtensor-axis --remark-format=yaml --remarks-output-file=%t.yaml
// RUN: FileCheck %s --check-prefix=YAML < %t.yaml
// RUN: dtensor-compile %s --explain -o - | FileCheck %s --check-prefix=JSON
// RUN: dtensor-opt %s --dtensor-prepare-remarks | FileCheck %s --check-prefix=PROBES
// RUN: not dtensor-opt %s --dtensor-emit-remarks 2>&1 | FileCheck %s --check-prefix=EARLY

// With no filter, all are shown.
// ALL-DAG: Category:dtensor-layout
// ALL-DAG: Category:dtensor-unoptimized
// ALL-DAG: Category:dtensor-memory

dtensor.plan #dtensor.mesh<tp = 2> {
  dtensor.boundary "up" parameters {weight = [shard(1)]}
}

// An unplanned module has layouts too, as does a result that nothing uses.
// CHECK: remark: [Analysis] layout {{.*}} Element=f32, Layout=replicate, Module=up, Name=x, Role=input, Shape=4x8
// CHECK: remark: {{.*}} Layout=shard(1), Module=up, Name=0, Role=result, Shape=4x5
// CHECK: remark: {{.*}} Layout=shard(1), Module=act, Name=0, Role=input, Shape=4x5
// CHECK: remark: {{.*}} Layout=shard(1), Module=act, Name=y, Role=result, Shape=4x5
// CHECK: remark: {{.*}} Layout=shard(1), Module=act, Name=unused, Role=result, Shape=4x5
// CHECK: remark: [Analysis] axis {{.*}} Name=tp, Ranks=2
// CHECK: remark: {{.*}} Layout=replicate, Module=, Name=x, Role=input, Shape=4x8
// CHECK: remark: {{.*}} Layout=shard(1), Module=up, Name=weight, Role=parameter, Shape=8x5
// CHECK: remark: {{.*}} Layout=shard(1), Module=, Name=0, Role=result, Shape=4x5

// The first rank has 3 of the 5 columns. The matmul's 48 bytes of workspace are rounded up to 256.
// CHECK: remark: [Analysis] memory {{.*}} Gradients=0, Inputs=128, Kept=0, Parameters=96, Peak=528, Phase=forward, Results=48, Saved=0, Workspace=256

// YAML: Name: axis
// YAML: DebugLoc: { File: model.py, Line: 1, Column: 2 }
// YAML: - Ranks: '2'
// JSON: {"args":{{\[\[}}"Name","tp"],["Ranks","2"],["Link","shared_memory"],["Assumed","true"],{{.*}}],"name":"axis","source":"model.py:1:2"}
// PROBES: attributes {explained_results = 1 : i64}
// PROBES: tensor.cast %{{.*}} {probe = ["result", "unused"]}
// EARLY: error: 'forward' is not a per-rank function; use --dtensor-explain
func.func @forward(%x: tensor<4x8xf32> {dtensor.name = "x"}, %w: tensor<8x5xf32> {dtensor.parameter = ["up.weight"]}) -> tensor<4x5xf32> {
  %h = dtensor.call "up"(%in = %x : tensor<4x8xf32>) -> (tensor<4x5xf32>) attributes {input_names = ["x"]} {
    %zero = arith.constant dense<0.0> : tensor<4x5xf32>
    %0 = linalg.matmul ins(%in, %w : tensor<4x8xf32>, tensor<8x5xf32>) outs(%zero : tensor<4x5xf32>) -> tensor<4x5xf32>
    dtensor.yield %0 : tensor<4x5xf32>
  }
  %y, %unused = dtensor.call "act"(%in = %h : tensor<4x5xf32>) -> (tensor<4x5xf32>, tensor<4x5xf32>) attributes {output_names = ["y", "unused"]} {
    %0 = math.tanh %in : tensor<4x5xf32>
    %1 = math.exp %in : tensor<4x5xf32>
    dtensor.yield %0, %1 : tensor<4x5xf32>, tensor<4x5xf32>
  }
  return %y : tensor<4x5xf32>
} loc("model.py":1:2)
