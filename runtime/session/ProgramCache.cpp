#include "runtime/session/ProgramCache.h"

#include "program/Encoding.h"
#include "runtime/session/StateLayout.h"
#include "support/Checksum.h"

#include <algorithm>

namespace meshwright::runtime {

ProgramHandle ProgramCache::findOrRead(const Path &path) const {
  MappedFile file(path);
  // The header contains a checksum of the rest.
  uint64_t checksum =
      computeChecksum(file.getCharacters().substr(0, program::kHeaderBytes));
  if (auto found =
          std::ranges::find(entries, checksum, &CachedProgram::checksum);
      found != entries.end())
    return *found;
  program::Program decoded =
      program::decodeProgram(file.getCharacters(), path.native());
  uint64_t layoutChecksum = computeStateLayoutChecksum(decoded);
  return std::make_shared<CachedProgram>(checksum, std::move(decoded),
                                         layoutChecksum);
}

ProgramHandle ProgramCache::markUsed(const ProgramHandle &program,
                                     std::span<const ProgramHandle> pinned) {
  std::erase(entries, program);
  entries.push_back(program);
  if (entries.size() <= kMaxProgramCount)
    return nullptr;
  ProgramHandle evicted =
      *std::ranges::find_if(entries, [&](const ProgramHandle &entry) {
        return !std::ranges::contains(pinned, entry);
      });
  std::erase(entries, evicted);
  return evicted;
}

} // namespace meshwright::runtime
