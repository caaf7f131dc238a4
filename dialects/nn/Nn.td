// Includes the definitions of all ops of the nn dialect.

#ifndef MESHWRIGHT_DIALECTS_NN_NN_TD
#define MESHWRIGHT_DIALECTS_NN_NN_TD

include "dialects/nn/ops/Attention.td"
include "dialects/nn/ops/Elementwise.td"
include "dialects/nn/ops/Experts.td"
include "dialects/nn/ops/Indexing.td"
include "dialects/nn/ops/Lookups.td"
include "dialects/nn/ops/Norms.td"
include "dialects/nn/ops/Optimizers.td"
include "dialects/nn/ops/Matmul.td"
include "dialects/nn/ops/Reductions.td"
include "dialects/nn/ops/Scopes.td"
include "dialects/nn/ops/Shapes.td"
include "dialects/nn/ops/Sources.td"

#endif // MESHWRIGHT_DIALECTS_NN_NN_TD
