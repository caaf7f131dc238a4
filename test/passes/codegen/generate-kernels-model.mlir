// RUN: meshwright-opt %layers --lower=device=cuda --generate-kernels | FileCheck %s --check-prefix=PTX
// RUN: meshwright-opt %layers --lower=device=cpu --generate-kernels \
// RUN:   | FileCheck %s --check-prefix=HOST --implicit-check-not=.entry

// The GPU moves 16 bytes at a time, and reduces with shuffles.
// PTX-DAG: .visible .entry kernel_0(
// PTX-DAG: ld.global{{[.a-zA-Z0-9:_]*}}.{{v4.[bf]32|v2.b64}}
// PTX-DAG: st.global{{[.a-zA-Z0-9:_]*}}.{{v4.[bf]32|v2.b64}}
// PTX-DAG: shfl.sync

// HOST: exec.kernel @kernel_0 {{.*}} code = #exec.kernel_code<{{.*}} bytes = "{{.+}}">
