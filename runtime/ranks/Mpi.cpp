// Implements `Transport` with MPI. It is a loadable module, so that the rest of
// the runtime does not link MPI.

#include "runtime/ranks/Mpi.h"

#include "support/Error.h"

#include <algorithm>
#include <cstdlib>
#include <format>
#include <mpi.h>
#include <thread>
#include <unistd.h>

namespace meshwright::runtime {
namespace {

/// MPI's default error handler aborts the job, so return codes are not checked.
class MpiTransport final : public Transport {
public:
  MpiTransport(int rank, int size, Seconds timeout, const FailureFlag &failure)
      : Transport(rank, size, timeout), failure(failure) {
    // A private communicator separates this transport's messages from those of
    // other sessions and of the application.
    MPI_Request request;
    MPI_Comm_idup(MPI_COMM_WORLD, &communicator, &request);
    if (!waitForRequest(request, Clock::now()))
      throw RunError(
          std::format("rank {} waited {} s for its peers in 'start-up'", rank,
                      timeout.count()));
  }

  /// `MPI_Comm_free` is collective, but does not wait for the other ranks.
  ~MpiTransport() override {
    int isFinalized = 0;
    MPI_Finalized(&isFinalized);
    if (!isFinalized && !failure.isSet())
      MPI_Comm_free(&communicator);
  }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives,
                std::string_view operation) override {
    requests.clear();
    peers.clear();
    for (const Receive &receive : receives)
      postMessage(receive, MPI_Irecv);
    for (const Send &send : sends)
      postMessage(send, MPI_Isend);
    Clock::time_point start = Clock::now();
    for (size_t i = 0; i < requests.size(); ++i)
      if (!waitForRequest(requests[i], start))
        throw RunError(formatTimeoutError(peers[i], operation));
  }

private:
  /// Posts `message` in chunks, because MPI element counts are `int`.
  void postMessage(const auto &message, auto postFunction) {
    constexpr size_t kChunkBytes = size_t{1} << 30;
    for (size_t offset = 0; offset < message.bytes.size();
         offset += kChunkBytes) {
      auto count = static_cast<int>(
          std::min(kChunkBytes, message.bytes.size() - offset));
      postFunction(message.bytes.data() + offset, count, MPI_BYTE, message.peer,
                   0, communicator, &requests.emplace_back());
      peers.push_back(message.peer);
    }
  }

  /// Sets `failure` and returns false on a timeout.
  bool waitForRequest(MPI_Request &request, Clock::time_point start) {
    while (!isComplete(request)) {
      Seconds elapsed = Clock::now() - start;
      if (elapsed > getTimeout()) {
        failure.set();
        return false;
      }
      // MPI progresses only when polled, so only a long wait sleeps.
      if (elapsed > Seconds(0.1))
        std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return true;
  }

  static bool isComplete(MPI_Request &request) {
    int isDone = 0;
    MPI_Test(&request, &isDone, MPI_STATUS_IGNORE);
    return isDone != 0;
  }

  FailureFlag failure;
  MPI_Comm communicator = MPI_COMM_NULL;
  std::vector<MPI_Request> requests;
  std::vector<int> peers;
};

/// The failure flag of the most recently created transport.
std::optional<FailureFlag> latestFailure;
pid_t initializingProcess;

/// `MPI_Finalize` waits for every rank without a timeout. A rank that failed
/// therefore exits without calling it, and mpirun terminates the other ranks.
void finalizeAtExit(int exitStatus, void *) {
  int isFinalized = 0;
  MPI_Finalized(&isFinalized);
  if (!isFinalized && exitStatus == 0 && !latestFailure->isSet() &&
      getpid() == initializingProcess)
    MPI_Finalize();
}

/// MPI can be initialized once per process, so it outlives each transport.
void initializeMpi() {
  int isInitialized = 0, threadSupport = 0;
  MPI_Initialized(&isInitialized);
  if (isInitialized)
    return;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threadSupport);
  initializingProcess = getpid();
  on_exit(finalizeAtExit, nullptr);
}

} // namespace

[[gnu::visibility("default")]] Transport *
meshwrightCreateMpiTransport(double timeoutSeconds,
                             const FailureFlag &failure) {
  latestFailure = failure;
  initializeMpi();
  int rank = 0, size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return new MpiTransport(rank, size, Seconds(timeoutSeconds), failure);
}

} // namespace meshwright::runtime
