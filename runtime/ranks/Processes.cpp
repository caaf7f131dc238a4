// Runs ranks as forked processes, under a parent process that only supervises
// them.

#include "runtime/ranks/Rank.h"
#include "runtime/ranks/Sockets.h"
#include "support/Format.h"
#include "support/Parallel.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

namespace meshwright::runtime {
namespace {

/// The first error that any rank threw.
struct FirstError {
  /// Stores the error unless another rank has already stored one.
  void tryRecord(std::string_view description, bool fromInput) {
    if (isClaimed.exchange(true))
      return;
    message = description;
    isInputError = fromInput;
    isWritten = true;
  }

  std::atomic<bool> isClaimed, isWritten;
  bool isInputError;
  FixedString message;
};

/// `sockets[rank][peer]` is the socket that connects `rank` to `peer`.
using SocketTable = std::vector<std::vector<FileDescriptor>>;

SocketTable createSocketPairs(int rankCount) {
  raiseFileDescriptorLimit();
  SocketTable sockets(rankCount);
  for (int rank = 0; rank < rankCount; ++rank) {
    sockets[rank].resize(rankCount);
    for (int peer = 0; peer < rank; ++peer) {
      std::array<int, 2> socketPair{};
      if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0,
                     socketPair.data()) != 0)
        throwErrnoError(std::format(
            "cannot create the sockets between {} ranks", rankCount));
      sockets[rank][peer] = FileDescriptor(socketPair[0]);
      sockets[peer][rank] = FileDescriptor(socketPair[1]);
    }
  }
  return sockets;
}

[[noreturn]] void runChild(int rank, SocketTable &sockets, Seconds timeout,
                           const RankFunction &function,
                           FirstError &firstError) {
  // The transport outlives the catch blocks, so this rank records its error
  // before peers see the sockets close and record theirs.
  SocketTransport transport(rank, std::move(sockets[rank]), timeout);
  sockets.clear();
  int status = 1;
  try {
    function({transport,
              std::max(1, getAvailableCoreCount() / transport.size()), rank});
    transport.barrier("finishing");
    status = 0;
  } catch (const InputError &error) {
    firstError.tryRecord(error.what(), /*fromInput=*/true);
  } catch (const std::exception &error) {
    firstError.tryRecord(error.what(), /*fromInput=*/false);
  } catch (...) {
    firstError.tryRecord(
        std::format("rank {} failed with an unknown exception", rank),
        /*fromInput=*/false);
  }
  std::fflush(nullptr);
  std::_Exit(status);
}

/// The forked ranks. The destructor kills and reaps those that are still
/// running.
class ChildProcesses {
public:
  ChildProcesses() = default;
  ChildProcesses(const ChildProcesses &) = delete;
  ChildProcesses &operator=(const ChildProcesses &) = delete;
  ~ChildProcesses() {
    for (Child child : running)
      kill(child.pid, SIGKILL);
    for (Child child : running)
      while (waitpid(child.pid, nullptr, 0) < 0 && errno == EINTR) {
      }
  }

  void addChild(int rank, pid_t pid) { running.push_back({rank, pid}); }

  /// Returns when all children have exited with status 0, or shortly after one
  /// fails. Polls each PID, so that it never reaps an unrelated child process.
  void waitForAll() {
    // After the first failure, wait this long for the rank that caused it to
    // exit too.
    constexpr Seconds kGracePeriod{0.25};
    Clock::time_point deadline = Clock::time_point::max();
    while (!running.empty() && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      std::erase_if(running, [&](Child child) { return tryReap(child); });
      if (failure)
        deadline = std::min(deadline, computeDeadline(kGracePeriod));
    }
  }

  /// Describes the first failure; termination by a signal takes precedence over
  /// an exit status.
  std::optional<std::string> failure;
  bool wasSignaled = false;

private:
  struct Child {
    int rank;
    pid_t pid;
  };

  bool tryReap(Child child) {
    int status = 0;
    if (waitpid(child.pid, &status, WNOHANG) == 0)
      return false;
    if (WIFSIGNALED(status) && !std::exchange(wasSignaled, true))
      failure = std::format("rank {} died of signal {} ({})", child.rank,
                            WTERMSIG(status), strsignal(WTERMSIG(status)));
    else if (status != 0 && !failure)
      failure = std::format("rank {} exited with status {}", child.rank,
                            WEXITSTATUS(status));
    return true;
  }

  std::vector<Child> running;
};

} // namespace

void runOnProcesses(int rankCount, Seconds timeout,
                    const RankFunction &function) {
  ProcessShared<FirstError> firstError;
  SocketTable sockets = createSocketPairs(rankCount);
  ChildProcesses children;
  pid_t parent = getpid();
  std::fflush(nullptr);
  for (int rank = 0; rank < rankCount; ++rank) {
    pid_t pid = fork();
    if (pid < 0)
      throwErrnoError(std::format("cannot start rank {}", rank));
    if (pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent)
        std::_Exit(1);
      runChild(rank, sockets, timeout, function, *firstError);
    }
    children.addChild(rank, pid);
  }
  sockets.clear();
  children.waitForAll();

  if (!children.failure)
    return;
  if (!firstError->isWritten)
    throw RunError(*children.failure);
  std::string message = firstError->message.str();
  if (firstError->isInputError)
    throw InputError(message);
  throw RunError(children.wasSignaled
                     ? std::format("{}; {}", *children.failure, message)
                     : message);
}

} // namespace meshwright::runtime
