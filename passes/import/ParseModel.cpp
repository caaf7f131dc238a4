#include "passes/import/ParseModel.h"

#include "dialects/nn/Nn.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/ADT/StringExtras.h"

#include <format>

using namespace mlir;

namespace meshwright {

/// Returns the first token of `text`. This lexer recognizes only comments,
/// strings, arrows and identifiers; any other character is a token by itself.
static StringRef lexToken(StringRef text) {
  if (text.starts_with("//"))
    return text.take_front(text.find_first_of("\r\n"));
  if (text.starts_with("->"))
    return text.take_front(2);
  size_t length = 1;
  if (text.front() == '"') {
    while (length < text.size() && text[length] != '"')
      length += text[length] == '\\' ? 2 : 1;
    return text.take_front(length + 1);
  }
  bool hasSigil = StringRef("#!%@^").contains(text.front());
  if (hasSigil || llvm::isAlpha(text.front()))
    while (length < text.size() &&
           (llvm::isAlnum(text[length]) ||
            StringRef(hasSigil ? "_$.-" : "_$.").contains(text[length])))
      ++length;
  return text.take_front(length);
}

StringRef stripByteOrderMark(StringRef text) {
  text.consume_front("\xEF\xBB\xBF");
  return text;
}

std::optional<NestingError> findNestingError(StringRef text) {
  constexpr int kMaxNesting = 256;
  if (text.starts_with("ML\xEFR"))
    return NestingError{0, "the model is MLIR bytecode; expected text, to "
                           "which meshwright-opt can convert it"};
  const char *start = text.data();
  // A use of an alias counts as deep as the nesting of its definition.
  llvm::StringMap<int> aliasDepths;
  int depth = 0;
  for (StringRef previousToken, currentAlias; !(text = text.ltrim()).empty();) {
    StringRef token = lexToken(text);
    size_t offset = token.data() - start;
    text = text.drop_front(token.size());
    if (token.starts_with("//"))
      continue;
    if (token == "affine_map" || token == "affine_set")
      return NestingError{offset, token.str() + " is not supported in a model"};
    // No token terminates an alias definition, but a definition cannot contain
    // its own name, so it has ended by the first use.
    if (token == "=" && depth == 0)
      currentAlias = previousToken;
    else if (token == currentAlias)
      currentAlias = "";
    depth += StringRef("([{<").contains(token.front());
    depth = std::max(depth - StringRef(")]}>").contains(token.front()), 0);
    int tokenDepth = depth + aliasDepths.lookup(token);
    if (tokenDepth > kMaxNesting)
      return NestingError{
          offset,
          std::format("brackets nest past the limit of {}", kMaxNesting)};
    if (currentAlias.starts_with('#') || currentAlias.starts_with('!'))
      aliasDepths[currentAlias] =
          std::max(aliasDepths.lookup(currentAlias), tokenDepth);
    previousToken = token;
  }
  return std::nullopt;
}

/// Checks all tensor types. This must precede the op verifiers, whose
/// arithmetic on shapes could otherwise overflow.
static LogicalResult verifyTensorTypes(ModuleOp module) {
  auto hasInvalidType = [](Value value) {
    if (!isa<RankedTensorType>(value.getType()))
      return false;
    if (!dist::getLayoutAttr(value))
      return failed(nn::verifyTensorType(value.getLoc(), value.getType()));
    emitError(value.getLoc()) << "type " << value.getType()
                              << " has a layout, but a model's types have no "
                                 "layouts; use 'dist.shard'";
    return true;
  };
  WalkResult result = module.walk<WalkOrder::PreOrder>([&](Block *block) {
    bool hasError = llvm::any_of(block->getArguments(), hasInvalidType) ||
                    llvm::any_of(*block, [&](Operation &op) {
                      return llvm::any_of(op.getResults(), hasInvalidType);
                    });
    return hasError ? WalkResult::interrupt() : WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

OwningOpRef<ModuleOp> parseModel(const Source &model, MLIRContext &context) {
  StringRef text = stripByteOrderMark(model.text);
  if (std::optional<NestingError> error = findNestingError(text)) {
    emitError(UnknownLoc::get(&context), error->message);
    return nullptr;
  }
  auto module = parseSourceString<ModuleOp>(
      text, ParserConfig(&context, /*verifyAfterParse=*/false), model.name);
  if (!module || failed(verifyTensorTypes(*module)) || failed(verify(*module)))
    return nullptr;
  return module;
}

} // namespace meshwright
