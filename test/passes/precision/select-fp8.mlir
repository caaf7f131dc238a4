// RUN: meshwright-opt --split-input-file --verify-diagnostics --mix-precision --select-fp8 %s | FileCheck %s

// A gated MLP and an output layer. The slots are 4 activations, 2 gradients, 1 output gradient, 2 trained weights and
// 1 frozen weight. `gate` and `up` share their slots, and have a fourth one for the input of the activation function.
// CHECK:       nn.fp8_decisions = {down = "", gate = "", head = "", narrow = "its width of 3 is below fp8.min_width (768)", up = ""}
// CHECK-SAME:  nn.fp8_slot_counts = array<i64: 4, 2, 1, 2, 1>
// CHECK:       nn.linear {{.*}} {fp8_slots = array<i64: 0, 7, 4, 3>}
// CHECK:       nn.linear {{.*}} {fp8_slots = array<i64: 0, 7, 4, 3>}
// CHECK:       nn.linear {{.*}} {fp8_slots = array<i64: 1, 8, 5>}
// CHECK:       nn.linear {{.*}} {fp8_slots = array<i64: 2, 9, 6>}
// CHECK:       nn.linear %{{[0-9]+}}, %{{[0-9]+}} :
!t = tensor<1024x1024xf32>
module attributes {dist.strategy = #dist.strategy<precision = fp8>} {
  dist.mesh @world ["dp" = 1]
  func.func @main() -> (!t, tensor<1024x2xf32>) {
    %x = nn.input "x" : !t
    %gate = nn.parameter "gate" ones : !t
    %up = nn.parameter "up" ones : !t
    %down = nn.parameter "down" ones : !t
    %head = nn.parameter "head" ones frozen : !t
    %narrow = nn.parameter "narrow" ones : tensor<2x1024xf32>
    %0 = nn.linear %x, %gate : !t
    %1 = nn.linear %x, %up : !t
    %2 = nn.multiply %0, %1 : !t
    %3 = nn.linear %2, %down : !t
    %4 = nn.add %3, %x : !t
    %5 = nn.linear %4, %head : !t
    %6 = nn.linear %3, %narrow : (!t, tensor<2x1024xf32>) -> tensor<1024x2xf32>
    return %5, %6 : !t, tensor<1024x2xf32>
  }
}

// -----

!t = tensor<4x4xbf16>
dist.mesh @world ["dp" = 1]
func.func @main() -> !t {
  %x = nn.input "x" : !t
  // expected-error @below {{has fp8_slots, which only the compiler may set}}
  %0 = nn.linear %x, %x {fp8_slots = array<i64: 0, 1, 2>} : !t
  return %0 : !t
}
