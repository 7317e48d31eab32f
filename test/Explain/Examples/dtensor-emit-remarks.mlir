// RUN: dtensor-opt %s --dtensor-spmd --dtensor-to-buffers --dtensor-emit-remarks -o /dev/null 2>&1 \
// RUN:   | FileCheck %s

#replicate = #dtensor.layout<<tp = 2>, [replicate]>
#partial = #dtensor.layout<<tp = 2>, [partial(sum)]>
func.func @forward(%x: tensor<32xf32, #partial>) -> tensor<32xf32, #replicate> {
  %y = dtensor.redistribute %x for "the loss" : tensor<32xf32, #partial> to #replicate
  return %y : tensor<32xf32, #replicate>
}

// CHECK:      remark: [Analysis] axis {{.*}} Name=tp, Ranks=2
// CHECK:      remark: [Analysis] layout {{.*}} Layout=partial(sum), {{.*}} Role=input, Shape=32
// CHECK:      remark: [Analysis] layout {{.*}} Layout=replicate, {{.*}} Role=result, Shape=32
// CHECK:      remark: [Analysis] collective {{.*}} Axis=tp, Bytes=128, {{.*}} Kind=all_reduce, {{.*}} Reason="the loss"
// CHECK:      remark: [Analysis] memory {{.*}} Inputs=128, Kept=0, Parameters=0, Peak=256,
