// --bucket groups the parameters that are reduced and updated together. Each parameter below has 1024 bytes. The gradients
// are inputs, to keep the cases short.

// DEFINE: %{bytes} = 1000000
// DEFINE: %{check} = sed 's/bucket_bytes = 1>/bucket_bytes = %{bytes}>/' %s | meshwright-opt --split-input-file --bucket \
// DEFINE:   --verify-diagnostics | FileCheck %s --implicit-check-not=comm.all_reduce --implicit-check-not=nn.scale
// RUN: %{check} --check-prefixes=CHECK,LARGE
// REDEFINE: %{bytes} = 1024
// RUN: %{check} --check-prefixes=CHECK,EXACT
// REDEFINE: %{bytes} = 1025
// RUN: %{check} --check-prefixes=CHECK,OVERFLOW

// Buckets fill in the order in which the gradients are produced, here from "c" to "a". A parameter below bucket_bytes
// joins the open bucket even if it overflows it.
// CHECK-LABEL:   func.func @size_limit
// LARGE-COUNT-3: nn.parameter {{.*}}nn.bucket = 0
// EXACT-NEXT:    nn.parameter "a" {{.*}}nn.bucket = 2
// EXACT-NEXT:    nn.parameter "b" {{.*}}nn.bucket = 1
// EXACT-NEXT:    nn.parameter "c" {{.*}}nn.bucket = 0
// OVERFLOW-NEXT: nn.parameter "a" {{.*}}nn.bucket = 1
// OVERFLOW-NEXT: nn.parameter "b" {{.*}}nn.bucket = 0
// OVERFLOW-NEXT: nn.parameter "c" {{.*}}nn.bucket = 0
// The all-reduces and scales are removed, because --zero emits them for each bucket. Each update moves to its gradient.
// CHECK-NEXT:    %[[DC:.*]] = nn.input "dc"
// CHECK-NEXT:    nn.sgd %2, %[[DC]] {{.*}}nn.gradient_scale = 5.0
// CHECK-NEXT:    %[[DB:.*]] = nn.input "db"
// CHECK-NEXT:    nn.sgd %1, %[[DB]]
// CHECK-NEXT:    %[[DA:.*]] = nn.input "da"
// CHECK-NEXT:    nn.sgd %0, %[[DA]]
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
!replicated = tensor<256xf32, #dist.layout<#world, [256]>>
!partial = tensor<256xf32, #dist.layout<#world, [256], sum "dp">>
module attributes {dist.strategy = #dist.strategy<gradient_sync = <bucket_bytes = 1>>} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @size_limit() {
    %a = nn.parameter "a" zeros : !replicated
    %b = nn.parameter "b" zeros : !replicated
    %c = nn.parameter "c" zeros : !replicated
    %dc = nn.input "dc" : !partial
    %dc_sum = comm.all_reduce %dc over ["dp"] : !partial -> !replicated
    %dc_mean = nn.scale %dc_sum {by = 0.5} : !replicated
    %db = nn.input "db" : !partial
    %db_sum = comm.all_reduce %db over ["dp"] : !partial -> !replicated
    %db_mean = nn.scale %db_sum {by = 0.5} : !replicated
    %da = nn.input "da" : !partial
    %da_sum = comm.all_reduce %da over ["dp"] : !partial -> !replicated
    %da_mean = nn.scale %da_sum {by = 0.5} : !replicated
    nn.sgd %a, %da_mean {nn.gradient_scale = 0.5, lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !replicated, !replicated
    nn.sgd %b, %db_mean {nn.gradient_scale = 0.5, lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !replicated, !replicated
    nn.sgd %c, %dc_mean {nn.gradient_scale = 0.5, lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !replicated, !replicated
    return
  }
}

// -----

// A bucket without a collective may be 4 times as large.
// CHECK-LABEL:   func.func @local_gradients
// CHECK-COUNT-2: nn.parameter {{.*}}nn.bucket = 0
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
!replicated = tensor<256xf32, #dist.layout<#world, [256]>>
module attributes {dist.strategy = #dist.strategy<gradient_sync = <bucket_bytes = 1>>} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @local_gradients() {
    %a = nn.parameter "a" zeros : !replicated
    %da = nn.input "da" : !replicated
    nn.sgd %a, %da {lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !replicated, !replicated
    %b = nn.parameter "b" zeros : !replicated
    %db = nn.input "db" : !replicated
    nn.sgd %b, %db {lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0} : !replicated, !replicated
    return
  }
}

// -----

// Members must agree in their gradient's partial axes, their update's attributes and their replicated axes. Frozen
// parameters get the last buckets.
// CHECK-LABEL: func.func @compatibility
// LARGE:       nn.parameter "frozen" {{.*}}nn.bucket = 4
// LARGE:       nn.parameter "first" {{.*}}nn.bucket = 0
// LARGE:       nn.parameter "partial" {{.*}}nn.bucket = 1
// LARGE:       nn.parameter "other_rate" {{.*}}nn.bucket = 2
// LARGE:       nn.parameter "sharded" {{.*}}nn.bucket = 3
// LARGE:       nn.parameter "compatible" {{.*}}nn.bucket = 0
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
!replicated = tensor<256xf32, #dist.layout<#world, [256]>>
!partial = tensor<256xf32, #dist.layout<#world, [256], sum "dp">>
!sharded = tensor<256xf32, #dist.layout<#world, [256 ["dp"]]>>
module attributes {dist.strategy = #dist.strategy<gradient_sync = <bucket_bytes = 1>>} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @compatibility() {
    %frozen = nn.parameter "frozen" zeros : !replicated
    %first = nn.parameter "first" zeros : !replicated
    %d_first = nn.input "d_first" : !replicated
    nn.sgd %first, %d_first {lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !replicated, !replicated
    %partial = nn.parameter "partial" zeros : !replicated
    %d_partial = nn.input "d_partial" : !partial
    nn.sgd %partial, %d_partial {lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !replicated, !partial
    %other_rate = nn.parameter "other_rate" zeros : !replicated
    %d_other_rate = nn.input "d_other_rate" : !replicated
    nn.sgd %other_rate, %d_other_rate {lr = 0.2, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !replicated, !replicated
    %sharded = nn.parameter "sharded" zeros : !sharded
    %d_sharded = nn.input "d_sharded" : !sharded
    nn.sgd %sharded, %d_sharded {lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !sharded, !sharded
    %compatible = nn.parameter "compatible" zeros : !replicated
    %d_compatible = nn.input "d_compatible" : !replicated
    nn.sgd %compatible, %d_compatible {lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !replicated, !replicated
    return
  }
}

// -----

// With zero.dim, the reduce-scatter stays, and the scale before it is removed.
// CHECK-LABEL: func.func @sharded_gradient
// CHECK:       %[[LOCAL:.*]] = nn.input
// CHECK-NEXT:  %[[SHARD:.*]] = comm.reduce_scatter %[[LOCAL]]
// CHECK-NEXT:  nn.sgd %0, %[[SHARD]]
#world = #dist.mesh<@world ["dp" = 2] ranks [0, 1]>
!sharded = tensor<256xf32, #dist.layout<#world, [256 ["dp"]]>>
!partial = tensor<256xf32, #dist.layout<#world, [256], sum "dp">>
module attributes {dist.strategy = #dist.strategy<gradient_sync = <bucket_bytes = 1>>} {
  dist.mesh @world ["dp" = 2] ranks [0, 1]
  func.func @sharded_gradient() {
    %w = nn.parameter "w" zeros : !sharded
    %dw = nn.input "dw" : !partial
    %scaled = nn.scale %dw {by = 0.5} : !partial
    %shard = comm.reduce_scatter %scaled over ["dp"] : !partial -> !sharded
    nn.sgd %w, %shard {nn.gradient_scale = 0.5, lr = 0.1, momentum = 0.0, dampening = 0.0, nesterov = false, weight_decay = 0.0}
        : !sharded, !sharded
    return
  }
}

// -----

func.func @no_layout() {
  // expected-error @below {{needs the output of --complete}}
  %w = nn.parameter "w" zeros : tensor<256xf32>
  return
}
