#include "runtime/ranks/Agreement.h"

#include "support/Error.h"

#include <algorithm>

namespace meshwright::runtime {

LocalStatus::LocalStatus(const std::function<void()> &function) {
  try {
    function();
  } catch (const InputError &error) {
    kind = Kind::Input;
    message = error.what();
  } catch (const SaveError &error) {
    kind = Kind::Save;
    message = error.what();
  }
}

void LocalStatus::throwFirstError(Transport &transport,
                                  std::span<const Kind> kinds) const {
  auto firstFailure = std::ranges::find_if(
      kinds, [](Kind candidate) { return candidate != Kind::Success; });
  if (firstFailure == kinds.end())
    return;
  FixedString buffer(message);
  transport.broadcast(asMutableBytes(buffer), "reporting an error",
                      static_cast<int>(firstFailure - kinds.begin()));
  if (*firstFailure == Kind::Input)
    throw InputError(buffer.str());
  throw SaveError(buffer.str());
}

void runOnAllRanks(Transport &transport, std::string_view operation,
                   const std::function<void()> &function) {
  LocalStatus status(function);
  status.throwFirstError(transport,
                         transport.allGather(status.getKind(), operation));
}

} // namespace meshwright::runtime
