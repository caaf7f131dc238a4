// Renders the JSON report as plain-text tables for a terminal.

#include "planner/Units.h"
#include "planner/explain/Report.h"

#include "llvm/ADT/StringExtras.h"

#include <cmath>
#include <format>

namespace meshwright::planner {
namespace {

using TableRow = std::vector<std::string>;

/// Formats a JSON scalar. Replaces control characters with "?", so that names
/// in the model cannot inject terminal escape sequences.
std::string formatScalar(const Json &value) {
  std::string text =
      value.is_string() ? value.get<std::string>() : value.dump();
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

std::string joinScalars(const Json &list, const char *separator) {
  std::vector<std::string> items;
  for (const Json &item : list)
    items.push_back(formatScalar(item));
  return llvm::join(items, separator);
}

std::string formatMilliseconds(double milliseconds) {
  return formatSeconds(milliseconds / 1e3);
}

std::string formatPercentage(double fraction) {
  return std::format("{}%", std::lround(100 * fraction));
}

/// Returns, for example, "h.*.mlp x12" for a row that represents 12 layers.
std::string formatNameWithCount(const Json &row) {
  return formatScalar(row["name"]) +
         (row["count"] == 1 ? "" : " x" + formatScalar(row["count"]));
}

/// Removes the directory from a source location.
std::string formatShortLocation(const Json &source) {
  std::string location = formatScalar(source);
  return location.substr(location.rfind('/') + 1);
}

std::string formatRankList(const Json &ranks) {
  return ranks.size() <= 4
             ? std::format("[{}]", joinScalars(ranks, ", "))
             : std::format("[{}, {} ... {}]", formatScalar(ranks[0]),
                           formatScalar(ranks[1]), formatScalar(ranks.back()));
}

/// `rows[0]` is the header. Returns an empty string if there is no other row.
std::string formatTable(const std::string &title,
                        const std::vector<TableRow> &rows) {
  if (rows.size() == 1)
    return "";
  std::vector<size_t> widths(rows.front().size());
  for (const TableRow &row : rows)
    for (auto [width, cell] : llvm::zip(widths, row))
      width = std::max(width, cell.size());
  std::string table = "\n" + title + "\n";
  for (const TableRow &row : rows) {
    std::string line;
    for (auto [width, cell] : llvm::zip(widths, row))
      line += "  " + cell + std::string(width - cell.size(), ' ');
    table += llvm::StringRef(line).rtrim().str() + "\n";
  }
  return table;
}

std::string formatSummary(const Json &report) {
  double totalBytes = report["total_bytes"],
         memoryBytes = report["memory_bytes"];
  std::string summary = std::format(
      "{} on {} {} {}, simulated for {}\n", formatScalar(report["model"]),
      formatScalar(report["ranks"]), formatScalar(report["device"]),
      report["ranks"] == 1 ? "rank" : "ranks", formatScalar(report["cluster"]));
  summary += std::format("  step    {}: {} compute, {} exposed communication; "
                         "{} TFLOP/s per rank\n",
                         formatMilliseconds(report["step_ms"]),
                         formatPercentage(report["utilisation"]),
                         formatPercentage(report["exposed_communication"]),
                         formatScalar(report["tflops_per_rank"]));
  summary += std::format("  memory  {} of {}{}; the arena is {} bytes\n",
                         formatBytes(totalBytes), formatBytes(memoryBytes),
                         totalBytes > memoryBytes
                             ? ", " + formatBytes(totalBytes - memoryBytes) +
                                   " OVER THE LIMIT"
                             : "",
                         formatScalar(report["arena_bytes"]));
  for (const Json &mesh : report["meshes"])
    summary += std::format(
        "  mesh    {}: {} = {}, from rank {}\n", formatScalar(mesh["name"]),
        joinScalars(mesh["axes"], " x "), joinScalars(mesh["shape"], " x "),
        formatScalar(mesh["first_rank"]));
  for (const Json &row : report["gathered"])
    summary +=
        std::format("{}: warning: {} {} is gathered over {}, to {} per rank\n",
                    formatScalar(row["source"]), formatScalar(row["op"]),
                    formatNameWithCount(row), joinScalars(row["axes"], ", "),
                    formatBytes(row["local_bytes"]));
  return summary;
}

std::string formatPeakMemoryTable(const Json &rankClasses) {
  std::vector<TableRow> rows{{"ranks"}};
  for (const auto &kind : rankClasses[0]["memory"]["at_peak"].items())
    rows[0].push_back(kind.key());
  llvm::append_values(rows[0], "arena", "overhead");
  for (const Json &rankClass : rankClasses) {
    TableRow &row =
        rows.emplace_back(TableRow{formatRankList(rankClass["ranks"])});
    for (const Json &bytes : rankClass["memory"]["at_peak"])
      row.push_back(formatBytes(bytes));
    llvm::append_values(row, formatBytes(rankClass["arena_bytes"]),
                        formatBytes(rankClass["overhead_bytes"]));
  }
  return formatTable("Peak memory", rows);
}

constexpr size_t kChartWidth = 80;

/// Draws each column as the initial of its phase, in upper case for even
/// micro-batches, or as "~" for exposed communication.
std::string drawActivityChart(const Json &timeline, double stepMilliseconds) {
  std::string chart(kChartWidth, ' ');
  for (size_t column : llvm::seq(kChartWidth)) {
    double time =
        stepMilliseconds * (static_cast<double>(column) + 0.5) / kChartWidth;
    for (const Json &interval : timeline)
      if (interval["start_ms"] <= time && interval["end_ms"] > time) {
        std::string activity = interval["what"];
        chart[column] = activity == "communication" ? '~'
                        : interval["micro_batch"].get<int>() % 2
                            ? activity[0]
                            : llvm::toUpper(activity[0]);
        break;
      }
  }
  return chart;
}

/// Draws each column as a digit: the live bytes in tenths of the arena.
std::string drawMemoryChart(const Json &rankClass) {
  const Json &samplesByKind = rankClass["memory"]["over_time"];
  std::string chart;
  for (size_t column : llvm::seq(kChartWidth)) {
    int64_t liveBytes = 0;
    for (const Json &samples : samplesByKind)
      liveBytes +=
          samples[column * samples.size() / kChartWidth].get<int64_t>();
    chart += static_cast<char>(
        '0' + std::min<int64_t>(
                  9, 10 * liveBytes / rankClass["arena_bytes"].get<int64_t>()));
  }
  return chart;
}

std::string formatCharts(const Json &report) {
  std::vector<TableRow> activityRows{
      {"ranks",
       "Forward, Backward, Weights, Update; ~ is exposed communication"}};
  std::vector<TableRow> memoryRows{{"ranks", "tenths of the arena in use"}};
  for (const Json &rankClass : report["rank_classes"]) {
    std::string ranks = formatRankList(rankClass["ranks"]);
    activityRows.push_back(
        {ranks, drawActivityChart(rankClass["timeline"], report["step_ms"])});
    memoryRows.push_back({ranks, drawMemoryChart(rankClass)});
  }
  return formatTable("Timeline", activityRows) +
         formatTable("Memory over time", memoryRows);
}

std::string formatCommunicationTable(const Json &collectives) {
  std::vector<TableRow> rows{{"rank", "kind", "bytes", "group", "calls",
                              "time/call", "phase", "scope", "source"}};
  for (const Json &row : collectives)
    rows.push_back({formatScalar(row["rank"]), formatScalar(row["kind"]),
                    formatBytes(row["bytes"]), formatRankList(row["group"]),
                    std::to_string(row["calls"].get<int64_t>() *
                                   row["count"].get<int64_t>()),
                    formatMilliseconds(row["ms"]), formatScalar(row["phase"]),
                    (row["carries"] == "bucket" ? "bucket at " : "") +
                        formatScalar(row["name"]),
                    formatShortLocation(row["source"])});
  return formatTable("Communication", rows);
}

std::string formatFp8Table(const Json &layers) {
  std::vector<TableRow> rows{{"weight", "fp8", "reason"}};
  for (const Json &row : layers)
    rows.push_back({formatNameWithCount(row), row["fp8"] == true ? "yes" : "no",
                    formatScalar(row["reason"])});
  return formatTable("Linear layers", rows);
}

std::string formatExpertTable(const Json &layers) {
  std::vector<TableRow> rows{{"name", "experts", "local", "mean rows",
                              "max rows", "saved", "traffic"}};
  for (const Json &row : layers)
    rows.push_back(
        {formatNameWithCount(row), formatScalar(row["experts"]),
         formatScalar(row["local_experts"]), formatScalar(row["mean_rows"]),
         formatScalar(row["max_rows"]), formatBytes(row["saved_bytes"]),
         formatBytes(row["traffic_bytes"])});
  return formatTable("Experts, per rank and micro-batch", rows);
}

std::string formatTensorTable(const Json &tensors) {
  std::vector<TableRow> rows{
      {"name", "op", "source", "shape", "mesh", "placements", "causes"}};
  for (const Json &row : tensors) {
    std::vector<std::string> causes;
    for (const Json &cause : row["causes"])
      if (!cause.is_null() && !llvm::is_contained(causes, formatScalar(cause)))
        causes.push_back(formatScalar(cause));
    rows.push_back({formatNameWithCount(row), formatScalar(row["op"]),
                    formatShortLocation(row["source"]),
                    joinScalars(row["shape"], "x"), formatScalar(row["mesh"]),
                    joinScalars(row["placements"], ", "),
                    llvm::join(causes, "; ")});
  }
  return formatTable("Tensors", rows);
}

} // namespace

std::string formatTextReport(const Json &report) {
  return formatSummary(report) + formatPeakMemoryTable(report["rank_classes"]) +
         formatCharts(report) +
         formatCommunicationTable(report["collectives"]) +
         formatFp8Table(report["linear_layers"]) +
         formatExpertTable(report["experts"]) +
         formatTensorTable(report["tensors"]);
}

} // namespace meshwright::planner
