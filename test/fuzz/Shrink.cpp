// Shrinks a failing test case by greedily removing strategy entries and ops.

#include "passes/Driver.h"
#include "passes/analysis/StepFunction.h"
#include "test/fuzz/TestCase.h"

#include <optional>

using namespace mlir;

namespace meshwright::fuzz {

/// Returns the model of `testCase` with one op replaced and dead ops erased.
/// `indexFromEnd` is 0 for the op before the terminator. The replacement is the
/// operand at `operandIndex` if it has the result's type, or else a new
/// parameter. Returns `std::nullopt` if there is no such op.
static std::optional<std::string>
removeOp(const TestCase &testCase, size_t indexFromEnd, unsigned operandIndex) {
  std::unique_ptr<MLIRContext> context = createContext();
  auto module =
      runPasses(*context, testCase.createCompileRequest(), [](auto &) {});
  (*module)->setAttrs(ArrayRef<NamedAttribute>());
  func::FuncOp function = *module->getOps<func::FuncOp>().begin();
  Block &block = function.front();
  if (indexFromEnd + 1 >= block.getOperations().size())
    return std::nullopt;
  Operation *op =
      &*std::next(block.rbegin(), static_cast<int64_t>(indexFromEnd) + 1);
  Value result = op->getResult(0);
  ImplicitLocOpBuilder builder(op->getLoc(), op);
  if (operandIndex < op->getNumOperands() &&
      op->getOperand(operandIndex).getType() == result.getType())
    result.replaceAllUsesWith(op->getOperand(operandIndex));
  else if (op->getNumOperands() > 0 && dist::getScalarType(result).isF32())
    result.replaceAllUsesWith(nn::createValue<nn::ParameterOp>(
        builder,
        {{},
         {{"label", builder.getStringAttr("replacement" +
                                          Twine(block.getOperations().size()))},
          {"init", builder.getStringAttr("uniform")},
          {"init_arguments", builder.getDenseF64ArrayAttr({0.5, 1})}},
         builder.getF32Type(),
         dist::getGlobalShape(result)}));
  for (Operation &candidate : llvm::make_early_inc_range(llvm::reverse(block)))
    if (candidate.getNumResults() > 0 && candidate.use_empty())
      candidate.erase();
  for (unsigned index : llvm::reverse(llvm::seq(function.getNumArguments())))
    if (function.getArgument(index).use_empty())
      (void)function.eraseArgument(index);
  std::string modelText;
  llvm::raw_string_ostream stream(modelText);
  bool needsScopes = testCase.formatStrategy().contains("recompute");
  module->print(stream,
                OpPrintingFlags().enableDebugInfo(needsScopes).useLocalScope());
  return modelText;
}

TestCase
shrinkTestCase(TestCase testCase,
               const std::function<bool(const TestCase &)> &isFailing) {
  for (size_t index = testCase.strategyEntries.size(); index-- > 0;) {
    TestCase candidate = testCase;
    candidate.strategyEntries.erase(candidate.strategyEntries.begin() +
                                    static_cast<int64_t>(index));
    if (isFailing(candidate))
      testCase = candidate;
  }
  // Each op is tried twice: with operand 0 and with operand 1.
  for (size_t attempt = 0; std::optional<std::string> model =
                               removeOp(testCase, attempt / 2, attempt % 2);) {
    TestCase candidate{*model, testCase.strategyEntries};
    // The number of SSA value references measures the size of a model.
    if (llvm::count(*model, '%') < llvm::count(testCase.model, '%') &&
        isFailing(candidate))
      testCase = candidate;
    else
      ++attempt;
  }
  return testCase;
}

} // namespace meshwright::fuzz
