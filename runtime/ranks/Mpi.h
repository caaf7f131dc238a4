// The entry point of the MPI module.

#ifndef MESHWRIGHT_RUNTIME_RANKS_MPI_H
#define MESHWRIGHT_RUNTIME_RANKS_MPI_H

#include "runtime/ranks/FailureFlag.h"
#include "runtime/ranks/Transport.h"

namespace meshwright::runtime {

/// Collective. The caller owns the result. If this call initializes MPI, MPI is
/// finalized when the process exits with status 0 and `failure` is not set.
extern "C" Transport *meshwrightCreateMpiTransport(double timeoutSeconds,
                                                   const FailureFlag &failure);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_MPI_H
