#include "planner/explain/Explain.h"

#include "planner/Resources.h"
#include "planner/explain/Report.h"
#include "planner/search/Layers.h"

#include "llvm/ADT/StringMap.h"

namespace meshwright::planner {
namespace {

/// Replaces the layer index in the last word of `text` with "*": "place[1] on
/// h.3.mlp" becomes "place[1] on h.*.mlp".
std::string replaceLayerIndex(const std::string &text) {
  llvm::StringRef name = llvm::StringRef(text).substr(text.rfind(' ') + 1);
  llvm::StringRef layer = getLayerPrefix(name);
  if (layer.empty())
    return text;
  size_t nameOffset = name.data() - text.data();
  return text.substr(0, nameOffset + layer.rfind('.') + 1) + "*" +
         text.substr(nameOffset + layer.size());
}

/// Merges the `rows` that differ only in their layer index, and gives every row
/// a "count" of the rows that it represents.
Json mergeLayerRows(const Json &rows) {
  Json mergedRows = Json::array();
  llvm::StringMap<size_t> indexByPattern;
  for (const Json &row : rows) {
    Json pattern = row;
    pattern["name"] = replaceLayerIndex(row["name"]);
    if (row.contains("causes"))
      for (Json &cause : pattern["causes"])
        if (cause.is_string())
          cause = replaceLayerIndex(cause);
    auto [entry, inserted] = indexByPattern.try_emplace(
        formatCompactJson(pattern), mergedRows.size());
    if (inserted) {
      mergedRows.push_back(row);
      mergedRows.back()["count"] = 1;
      continue;
    }
    Json &mergedRow = mergedRows[entry->second];
    if (mergedRow["name"] != row["name"])
      mergedRow.update(pattern);
    mergedRow["count"] = mergedRow["count"].get<int64_t>() + 1;
  }
  return mergedRows;
}

/// Substitutes `report` for the REPORT placeholder in Page.html. Escaping "<"
/// prevents a string from closing the enclosing <script> element. No other
/// escaping is needed, because the page inserts strings only as text nodes.
std::string formatHtmlReport(const Json &report) {
  auto [prefix, suffix] = llvm::StringRef(kPageTemplate).split("REPORT");
  std::string page = prefix.str();
  for (char character : formatCompactJson(report))
    if (character == '<')
      page += "\\u003c";
    else
      page += character;
  return page + suffix.str();
}

} // namespace

std::string explainStrategy(const CompileRequest &request,
                            const Cluster &cluster, ReportFormat format) {
  Json report = buildReport(request, cluster);
  if (format == ReportFormat::Json)
    return formatJson(report);
  for (const char *key :
       {"tensors", "collectives", "gathered", "linear_layers", "experts"})
    report[key] = mergeLayerRows(report[key]);
  return format == ReportFormat::Html ? formatHtmlReport(report)
                                      : formatTextReport(report);
}

} // namespace meshwright::planner
