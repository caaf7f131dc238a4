// Writes execution traces in the Chrome trace format, which Perfetto opens.

#ifndef MESHWRIGHT_RUNTIME_IO_TRACE_H
#define MESHWRIGHT_RUNTIME_IO_TRACE_H

#include "runtime/core/Backend.h"

namespace meshwright::runtime {

/// Returns the trace as JSON, with one process per rank and one thread per
/// stream.
std::string
formatTrace(const program::Program &program,
            const std::vector<std::vector<TraceEvent>> &eventsByRank);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_TRACE_H
