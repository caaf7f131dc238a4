#include "passes/strategy/JsonReader.h"

#include "passes/strategy/Glob.h"
#include "passes/strategy/SourceError.h"

#include "llvm/ADT/STLExtras.h"

#include <cmath>
#include <format>
#include <nlohmann/json.hpp>
#include <set>

using Json = nlohmann::ordered_json;

namespace meshwright {

static constexpr int kMaxNesting = 32;
/// `ordered_json` looks up a key by linear search.
static constexpr size_t kMaxKeys = 4096;

static Json parseJson(const Source &source) {
  std::vector<std::set<std::string>> keysAtDepth(kMaxNesting + 2);
  auto checkLimits = [&](int depth, Json::parse_event_t event,
                         const Json &parsed) {
    if (depth > kMaxNesting)
      throw SourceError(
          source.name,
          std::format("nesting exceeds the limit of {} levels", kMaxNesting));
    if (event == Json::parse_event_t::object_start)
      keysAtDepth[depth + 1].clear();
    if (event == Json::parse_event_t::key &&
        !keysAtDepth[depth].insert(parsed).second)
      throw SourceError(source.name,
                        "duplicate key " + parsed.dump() + " in one object");
    if (keysAtDepth[depth].size() > kMaxKeys)
      throw SourceError(
          source.name,
          std::format("an object exceeds the limit of {} keys", kMaxKeys));
    return false;
  };
  try {
    // The first pass discards all values, because with a callback the time to
    // build a list is quadratic in its length.
    std::ignore = Json::parse(source.text, checkLimits);
    return Json::parse(source.text);
  } catch (const Json::exception &error) {
    // Drop the prefix "[json.exception.parse_error.101] ".
    throw SourceError(source.name,
                      llvm::StringRef(error.what()).split("] ").second.str());
  }
}

void JsonReader::readFile(const Source &source, Visitor visit) {
  Json json = parseJson(source);
  JsonReader(&json, source.name, "").visitObject(visit);
}

JsonReader JsonReader::operator[](const std::string &key) {
  knownKeys.push_back(key);
  auto iterator = value->find(key);
  return {iterator == value->end() ? nullptr : &*iterator, file,
          path.empty() ? key : path + "." + key};
}

JsonReader JsonReader::getRequiredMember(const std::string &key) {
  JsonReader member = (*this)[key];
  if (member)
    return member;
  std::vector<std::string> presentKeys = getKeys();
  for (const std::string &presentKey : presentKeys)
    if (llvm::StringRef(presentKey).edit_distance(key) <= 2)
      throwError("has the unknown key \"" + presentKey + "\"" +
                 formatSuggestion(presentKey, key));
  throwError("needs the key \"" + key + "\"");
}

void JsonReader::visitObject(Visitor visit) {
  if (!value)
    return;
  require(value->is_object(), "an object");
  visit(*this);
  std::set<std::string> knownKeySet(knownKeys.begin(), knownKeys.end());
  for (const std::string &key : getKeys())
    if (!knownKeySet.contains(key))
      throwError("has the unknown key \"" + key + "\"" +
                 formatSuggestion(key, knownKeys));
}

void JsonReader::visitElements(Visitor visit) {
  if (!value)
    return;
  require(value->is_array(), "a list");
  for (size_t index = 0; index < value->size(); ++index) {
    JsonReader element(&(*value)[index], file,
                       std::format("{}[{}]", path, index));
    visit(element);
  }
}

std::vector<std::string> JsonReader::getKeys() const {
  std::vector<std::string> names;
  for (const auto &element : value->items())
    names.push_back(element.key());
  return names;
}

void JsonReader::read(bool &result) const {
  if (!value)
    return;
  require(value->is_boolean(), "true or false");
  result = *value;
}

void JsonReader::read(std::string &result) const {
  if (value)
    result = getString();
}

void JsonReader::read(int64_t &result, int64_t min, int64_t max) const {
  if (!value)
    return;
  double number = value->is_number() ? value->get<double>() : NAN;
  require(number == std::floor(number) && number >= static_cast<double>(min) &&
              number <= static_cast<double>(max),
          std::format("an integer from {} to {}", min, max));
  result = *value;
}

void JsonReader::read(double &result, double min, double max) const {
  if (!value)
    return;
  require(value->is_number() && *value >= min && *value <= max,
          "a number from " + Json(min).dump() + " to " + Json(max).dump());
  result = *value;
}

std::string JsonReader::getString() const {
  require(value->is_string(), "a string");
  return *value;
}

size_t JsonReader::findNameIndex(llvm::ArrayRef<std::string> names) const {
  const auto *iterator = llvm::find(names, getString());
  if (iterator == names.end())
    throwError("is \"" + getString() + "\"; expected one of " +
               Json(names.vec()).dump() + formatSuggestion(getString(), names));
  return iterator - names.begin();
}

void JsonReader::throwError(const llvm::Twine &message) const {
  throw SourceError(file.str(),
                    (path.empty() ? "the file" : path) + " " + message.str());
}

void JsonReader::require(bool condition, const llvm::Twine &expected) const {
  if (!condition)
    throwError("must be " + expected + ", not " +
               (value->is_structured() ? std::string("an ") + value->type_name()
                                       : value->dump()));
}

} // namespace meshwright
