// Detects that torchrun was killed, which leaves its workers running.

#include "runtime/ranks/Rank.h"

#include <format>
#include <fstream>
#include <unistd.h>

namespace meshwright::runtime {
namespace {

/// Returns the parent PID of the session leader, or -1 if the leader has
/// exited. torchrun starts each worker in a new session, so this is torchrun's
/// PID even if the worker is a script that started this process.
pid_t getSessionLeaderParent() {
  pid_t leader = getsid(0);
  if (leader == getpid())
    return getppid();
  std::ifstream status(std::format("/proc/{}/status", leader));
  constexpr std::string_view kKey = "PPid:";
  for (std::string line; std::getline(status, line);)
    if (line.starts_with(kKey))
      return std::stoi(line.substr(kKey.size()));
  return -1;
}

/// torchrun's PID, read during static initialization, before a model is
/// compiled.
const std::optional<pid_t> kLauncherPid =
    std::getenv("TORCHELASTIC_RUN_ID") ? std::optional(getSessionLeaderParent())
                                       : std::nullopt;

} // namespace

bool hasLauncherExited() {
  return kLauncherPid && getSessionLeaderParent() != *kLauncherPid;
}

} // namespace meshwright::runtime
