// Two stages on two meshes. The reshard between them becomes a send and a recv.

dist.mesh @first ["x" = 1] ranks [0]
dist.mesh @second ["x" = 1] ranks [1]

func.func @model(%image: tensor<4x16xf32> {nn.name = "image"},
                 %label: tensor<4x8xf32> {nn.name = "label"}) -> tensor<f32> {
  %x = dist.shard %image on @first [replicate] : tensor<4x16xf32>
  %y = dist.shard %label on @second [replicate] : tensor<4x8xf32>

  %w0 = nn.parameter "stage0.in.weight" uniform(0.0, 1.0) : tensor<16x16xf32>
  %b0 = nn.parameter "stage0.in.bias" zeros : tensor<16xf32>
  %w1 = nn.parameter "stage0.out.weight" uniform(0.0, 1.0) : tensor<16x16xf32>
  %b1 = nn.parameter "stage0.out.bias" zeros : tensor<16xf32>
  %h0 = nn.linear %x, %w0, %b0 : (tensor<4x16xf32>, tensor<16x16xf32>, tensor<16xf32>) -> tensor<4x16xf32>
  %a0 = nn.relu %h0 : tensor<4x16xf32>
  %h1 = nn.linear %a0, %w1, %b1 : (tensor<4x16xf32>, tensor<16x16xf32>, tensor<16xf32>) -> tensor<4x16xf32>

  %moved = dist.reshard %h1 to @second [replicate] : tensor<4x16xf32>

  %w2 = nn.parameter "stage1.in.weight" uniform(0.0, 1.0) : tensor<16x16xf32>
  %b2 = nn.parameter "stage1.in.bias" zeros : tensor<16xf32>
  %w3 = nn.parameter "stage1.out.weight" uniform(0.0, 1.0) : tensor<8x16xf32>
  %b3 = nn.parameter "stage1.out.bias" zeros : tensor<8xf32>
  %h2 = nn.linear %moved, %w2, %b2 : (tensor<4x16xf32>, tensor<16x16xf32>, tensor<16xf32>) -> tensor<4x16xf32>
  %a2 = nn.relu %h2 : tensor<4x16xf32>
  %out = nn.linear %a2, %w3, %b3 : (tensor<4x16xf32>, tensor<8x16xf32>, tensor<8xf32>) -> tensor<4x8xf32>

  %error = nn.subtract %out, %y : tensor<4x8xf32>
  %squared = nn.square %error : tensor<4x8xf32>
  %loss = nn.mean %squared : (tensor<4x8xf32>) -> tensor<f32>
  return %loss : tensor<f32>
}
