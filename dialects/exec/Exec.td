// Every op of the exec dialect.

#ifndef MESHWRIGHT_DIALECTS_EXEC_EXEC_TD
#define MESHWRIGHT_DIALECTS_EXEC_EXEC_TD

include "dialects/exec/Buffers.td"
include "dialects/exec/Kernels.td"
include "dialects/exec/Launches.td"
include "dialects/exec/Primitives.td"
include "dialects/exec/Training.td"
include "dialects/exec/calls/Attention.td"
include "dialects/exec/calls/Communication.td"
include "dialects/exec/calls/Matmul.td"
include "dialects/exec/calls/Memory.td"

#endif // MESHWRIGHT_DIALECTS_EXEC_EXEC_TD
