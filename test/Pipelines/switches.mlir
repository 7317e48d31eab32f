// RUN: dtensor-opt %s --dtensor-spmd | FileCheck %s --check-prefix=ON
// RUN: dtensor-opt %s --dtensor-spmd="disable=merge-reductions,bucket" | FileCheck %s --check-prefix=OFF
// RUN: dtensor-opt %s --dtensor-to-cpu="disable=merge-reductions,bucket" | grep "call @ncclAllReduce" | count 2
// RUN: dtensor-run %s --check --disable=merge-reductions,fuse | FileCheck %s --check-prefix=CHECKED
// RUN: dtensor-compile --help | FileCheck %s --check-prefix=HELP

// RUN: not dtensor-opt %s --dtensor-spmd="disable=bucket,magic" 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not dtensor-opt %s --dtensor-to-buffers="disable=magic" 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not dtensor-opt %s --dtensor-to-gpu="disable=magic" 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not dtensor-compile %s -o %t --disable=bucket,magic 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not dtensor-run %s --disable=magic 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// ON: collective.all_reduce
// ON-NOT: collective.all_reduce
// OFF-COUNT-2: collective.all_reduce
// CHECKED: check passed
// HELP: merge-reductions: Postpone reductions
// UNKNOWN: there is no optimization 'magic'; there are merge-reductions, {{.*}}bucket,

#mesh = #dtensor.mesh<tp = 2>
#replicate = #dtensor.layout<#mesh, [replicate]>
!Whole = tensor<8xf32, #replicate>
!Terms = tensor<8xf32, #dtensor.layout<#mesh, [partial(sum)]>>

func.func @main(%a: !Terms, %b: !Terms) -> !Whole {
  %0 = dtensor.redistribute %a : !Terms to #replicate
  %1 = dtensor.redistribute %b : !Terms to #replicate
  %2 = arith.addf %0, %1 : !Whole
  return %2 : !Whole
}
