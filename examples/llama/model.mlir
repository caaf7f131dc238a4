// A Llama with 1.1B parameters, on 4 sequences of 2048 tokens. Its 32 query heads
// share 4 KV heads, and one matmul computes the MLP's gate and up projections.

!ids = tensor<4x2048xi64>
!tokens = tensor<4x2048x2048xf32>
!keys = tensor<4x2048x256xf32>
!fused = tensor<4x2048x11264xf32>
!hidden = tensor<4x2048x5632xf32>
!by_token = tensor<4x2048x32x64xf32>
!by_head = tensor<4x32x2048x64xf32>
!keys_by_token = tensor<4x2048x4x64xf32>
!keys_by_head = tensor<4x4x2048x64xf32>
!logits = tensor<4x2048x32000xf32>
!table = tensor<32000x2048xf32>
!square = tensor<2048x2048xf32>

func.func @norm(%x: !tokens) -> !tokens {
  %w = nn.parameter "weight" ones : tensor<2048xf32>
  %y = nn.rms_norm %x, %w {eps = 1.0e-5} : (!tokens, tensor<2048xf32>) -> !tokens
  return %y : !tokens
}

func.func @key_heads(%x: !tokens) -> !keys_by_head {
  %w = nn.parameter "weight" normal(0.0, 0.02) : tensor<256x2048xf32>
  %flat = nn.linear %x, %w : (!tokens, tensor<256x2048xf32>) -> !keys
  %split = nn.reshape %flat : (!keys) -> !keys_by_token
  %y = nn.transpose %split {dims = [0, 2, 1, 3]} : (!keys_by_token) -> !keys_by_head
  return %y : !keys_by_head
}

func.func @attention(%x: !tokens) -> !tokens {
  %wq = nn.parameter "q.weight" normal(0.0, 0.02) : !square
  %flat = nn.linear %x, %wq : (!tokens, !square) -> !tokens
  %split = nn.reshape %flat : (!tokens) -> !by_token
  %q = nn.transpose %split {dims = [0, 2, 1, 3]} : (!by_token) -> !by_head
  %k = nn.call "k" @key_heads(%x) : (!tokens) -> !keys_by_head
  %v = nn.call "v" @key_heads(%x) : (!tokens) -> !keys_by_head
  %turned_q = nn.rotary %q : !by_head
  %turned_k = nn.rotary %k : !keys_by_head
  %mixed = nn.attention %turned_q, %turned_k, %v {causal = true, p = 0.0}
      : (!by_head, !keys_by_head, !keys_by_head) -> !by_head
  %back = nn.transpose %mixed {dims = [0, 2, 1, 3]} : (!by_head) -> !by_token
  %joined = nn.reshape %back : (!by_token) -> !tokens
  %wo = nn.parameter "out.weight" normal(0.0, 0.02) : !square
  %y = nn.linear %joined, %wo : (!tokens, !square) -> !tokens
  return %y : !tokens
}

func.func @mlp(%x: !tokens) -> !tokens {
  %w0 = nn.parameter "gate_up.weight" normal(0.0, 0.02) : tensor<11264x2048xf32>
  %w1 = nn.parameter "down.weight" normal(0.0, 0.02) : tensor<2048x5632xf32>
  %both = nn.linear %x, %w0 : (!tokens, tensor<11264x2048xf32>) -> !fused
  %gate, %up = nn.split %both {dim = 2, sizes = [5632, 5632]} : (!fused) -> (!hidden, !hidden)
  %open = nn.silu %gate : !hidden
  %h = nn.multiply %open, %up : !hidden
  %y = nn.linear %h, %w1 : (!hidden, tensor<2048x5632xf32>) -> !tokens
  return %y : !tokens
}

func.func @layer(%x: !tokens) -> !tokens {
  %n0 = nn.call "attention_norm" @norm(%x) : (!tokens) -> !tokens
  %attended = nn.call "attention" @attention(%n0) : (!tokens) -> !tokens
  %middle = nn.add %x, %attended {nn.name = "residual"} : !tokens
  %n1 = nn.call "mlp_norm" @norm(%middle) : (!tokens) -> !tokens
  %fed = nn.call "mlp" @mlp(%n1) : (!tokens) -> !tokens
  %y = nn.add %middle, %fed {nn.name = "final_residual"} : !tokens
  return %y : !tokens
}

func.func @model(%ids: !ids {nn.name = "ids"}, %target: !ids {nn.name = "target"}) -> tensor<f32> {
  %table = nn.parameter "tokens" normal(0.0, 0.02) : !table
  %head = nn.parameter "head" normal(0.0, 0.02) : !table
  %x = nn.embedding %ids, %table {nn.name = "first_residual"} : (!ids, !table) -> !tokens
  %h = nn.repeat "h" 22 times @layer(%x) : (!tokens) -> !tokens
  %normed = nn.call "norm" @norm(%h) : (!tokens) -> !tokens
  %logits = nn.linear %normed, %head : (!tokens, !table) -> !logits
  %loss = nn.cross_entropy %logits, %target : (!logits, !ids) -> tensor<f32>
  return %loss : tensor<f32>
}
