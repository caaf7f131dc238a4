// --verify-phase=after=PHASE checks the invariants of that phase's output. Each case is valid up to one phase, and
// the RUN lines check both that phase and the first one that rejects it.

// RUN: rm -rf %t && split-file %s %t
// DEFINE: %{verify} = meshwright-opt -o /dev/null --verify-phase=after

// RUN: meshwright-opt %t/no-layout.mlir -o /dev/null
// RUN: not %{verify}=complete %t/no-layout.mlir 2>&1 | FileCheck %s --check-prefix=LAYOUT
// LAYOUT: error: 'nn.input' op has a result without a layout after --complete

// RUN: %{verify}=complete %t/convert.mlir
// RUN: not %{verify}=reshard %t/convert.mlir 2>&1 | FileCheck %s --check-prefix=CONVERT
// CONVERT: error: 'dist.convert' op must not remain after --reshard

// RUN: sed '/dist.convert/d' %t/convert.mlir | %{verify}=reshard
// RUN: sed '/dist.convert/d' %t/convert.mlir | not %{verify}=partition 2>&1 | FileCheck %s --check-prefix=NO-RANKS
// NO-RANKS: error: 'func.func' op has no dist.ranks after --partition

// RUN: %{verify}=partition %t/partitioned.mlir
// RUN: sed 's/array<i64: 1>/array<i64: 0>/' %t/partitioned.mlir | not %{verify}=partition 2>&1 \
// RUN:   | FileCheck %s --check-prefix=DUPLICATE-RANK
// DUPLICATE-RANK: error: 'func.func' op has rank 0

// RUN: not %{verify}=lower-to-exec %t/partitioned.mlir 2>&1 | FileCheck %s --check-prefix=NN-OP
// NN-OP: error: 'nn.input' op must not remain after --lower-to-exec

// RUN: %{verify}=lower-to-exec %t/lowered.mlir
// RUN: sed '/exec.schedule/d' %t/lowered.mlir | not %{verify}=lower-to-exec 2>&1 | FileCheck %s --check-prefix=SCHEDULE
// SCHEDULE: error: 'func.func' op must have exactly one 'exec.schedule'

// RUN: not %{verify}=lower-update %t/lowered.mlir 2>&1 | FileCheck %s --check-prefix=LOSS-SCALE
// LOSS-SCALE: error: 'exec.loss_scale' op must not remain after --lower-update

// RUN: sed '/exec.loss_scale/d' %t/lowered.mlir | %{verify}=lower-update
// RUN: sed '/exec.loss_scale/d' %t/lowered.mlir | not %{verify}=plan-memory 2>&1 | FileCheck %s --check-prefix=UNFUSED
// UNFUSED: error: 'exec.begin_fragment' op must not remain after --fuse

// RUN: not %{verify}=fuse %t/lowered.mlir 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// UNKNOWN: error: after is "fuse"; expected one of complete, lower-to-exec, lower-update, partition, plan-memory, reshard

//--- no-layout.mlir
func.func @model() {
  %x = nn.input "x" : tensor<4xf32>
  return
}

//--- convert.mlir
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
!sharded = tensor<4xf32, #dist.layout<#world, [4 ["dp"]]>>
!replicated = tensor<4xf32, #dist.layout<#world, [4]>>
dist.mesh @world ["dp" = 2] ranks [0, 1]
func.func @model() {
  %x = nn.input "x" : !sharded
  %y = dist.convert %x : !sharded -> !replicated
  return
}

//--- partitioned.mlir
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
dist.mesh @world ["dp" = 2] ranks [0, 1]
func.func @rank_0() attributes {dist.ranks = array<i64: 0>} {
  %x = nn.input "x" : tensor<4xf32, #dist.layout<#world, [4]>>
  return
}
func.func @rank_1() attributes {dist.ranks = array<i64: 1>} {
  return
}

//--- lowered.mlir
func.func @rank_0() attributes {dist.ranks = array<i64: 0>} {
  exec.begin_fragment "forward 0"
  %scale = exec.loss_scale
  exec.schedule initialize [] refresh_weights [] gradients [#exec.task<fragment = 0>] update []
  return
}
