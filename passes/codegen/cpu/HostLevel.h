// Detects the instruction set that host kernels are compiled for.

#ifndef MESHWRIGHT_PASSES_CODEGEN_CPU_HOSTLEVEL_H
#define MESHWRIGHT_PASSES_CODEGEN_CPU_HOSTLEVEL_H

namespace meshwright {

/// Returns this CPU's x86-64 microarchitecture level: 4 with AVX-512, else 3.
int getHostLevel();

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_CPU_HOSTLEVEL_H
