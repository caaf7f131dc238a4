// Reads user-written JSON files, with errors that name the file and the key.

#ifndef MESHWRIGHT_PASSES_STRATEGY_JSONREADER_H
#define MESHWRIGHT_PASSES_STRATEGY_JSONREADER_H

#include "passes/Compiler.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/Twine.h"

#include <nlohmann/json_fwd.hpp>

namespace meshwright {

/// A value in a JSON file, which may be absent. Every method may throw
/// `SourceError`. The `read` methods leave `result` unchanged, and the visitors
/// do nothing, if the value is absent.
class JsonReader {
public:
  using Visitor = llvm::function_ref<void(JsonReader &)>;

  /// Parses `source`, and visits its top-level object.
  static void readFile(const Source &source, Visitor visit);

  explicit operator bool() const { return value != nullptr; }
  /// Returns the member `key` of this object, which may be absent.
  JsonReader operator[](const std::string &key);
  /// Returns the member `key` of this object, which must be present.
  JsonReader getRequiredMember(const std::string &key);

  /// Calls `visit` on this object, then rejects any key that it did not look
  /// up.
  void visitObject(Visitor visit);
  /// Calls `visit` on each element of this list.
  void visitElements(Visitor visit);
  std::vector<std::string> getKeys() const;

  void read(bool &result) const;
  void read(std::string &result) const;
  void read(int64_t &result, int64_t min, int64_t max) const;
  void read(double &result, double min, double max) const;
  /// Reads one of `names`, and sets `result` to its index.
  template <typename Enum>
  void read(Enum &result, llvm::ArrayRef<std::string> names) const {
    if (value)
      result = static_cast<Enum>(findNameIndex(names));
  }
  std::string getString() const;

  llvm::StringRef getFile() const { return file; }
  /// Returns the keys and indices that lead to this value, as in
  /// "place[0].match".
  const std::string &getPath() const { return path; }
  /// Throws a `SourceError` whose text is the path, followed by `message`.
  [[noreturn]] void throwError(const llvm::Twine &message) const;

private:
  JsonReader(const nlohmann::ordered_json *value, llvm::StringRef file,
             std::string path)
      : value(value), file(file), path(std::move(path)) {}

  void require(bool condition, const llvm::Twine &expected) const;
  size_t findNameIndex(llvm::ArrayRef<std::string> names) const;

  const nlohmann::ordered_json *value;
  llvm::StringRef file;
  std::string path;
  /// The keys that `operator[]` has looked up.
  std::vector<std::string> knownKeys;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_STRATEGY_JSONREADER_H
