// Implements the ops of Sources.td.

#include "dialects/nn/Nn.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

#include <numbers>

using namespace mlir;

namespace meshwright::nn {

/// Parses an integer, a floating-point literal, `inf` or `neg_inf`.
static ParseResult parseReal(OpAsmParser &parser, double &value) {
  for (auto [keyword, sign] : {std::pair("inf", 1), std::pair("neg_inf", -1)})
    if (succeeded(parser.parseOptionalKeyword(keyword))) {
      value = sign * std::numeric_limits<double>::infinity();
      return success();
    }
  SMLoc location = parser.getCurrentLocation();
  StringRef text(location.getPointer());
  StringRef suffix = text.ltrim("-0123456789");
  if (suffix.starts_with("."))
    return parser.parseFloat(value);
  int64_t integer = 0;
  if (suffix.starts_with_insensitive("e"))
    return parser.emitError(
        location, "expected a decimal point before the exponent, as in 1.0e-5");
  ParseResult result = parser.parseInteger(integer);
  value = static_cast<double>(integer);
  return result;
}

static void printReal(OpAsmPrinter &printer, double value) {
  if (std::isinf(value)) {
    printer << (value > 0 ? "inf" : "neg_inf");
    return;
  }
  SmallString<32> text;
  APFloat(value).toString(text);
  if (!StringRef(text).contains('.'))
    text = StringRef(text).contains('E') ? llvm::formatv("{0:e17}", value).str()
                                         : (text + ".0").str();
  printer << text;
}

//===----------------------------------------------------------------------===//
// ParameterOp
//===----------------------------------------------------------------------===//

ParseResult ParameterOp::parse(OpAsmParser &parser, OperationState &state) {
  Builder &builder = parser.getBuilder();
  std::string label;
  StringRef init;
  SmallVector<double> arguments;
  if (parser.parseString(&label) || parser.parseKeyword(&init) ||
      parser.parseCommaSeparatedList(AsmParser::Delimiter::OptionalParen, [&] {
        return parseReal(parser, arguments.emplace_back());
      }))
    return failure();
  state.addAttribute("label", builder.getStringAttr(label));
  state.addAttribute("init", builder.getStringAttr(init));
  state.addAttribute("init_arguments", builder.getDenseF64ArrayAttr(arguments));
  if (succeeded(parser.parseOptionalKeyword("frozen")))
    state.addAttribute("frozen", builder.getUnitAttr());
  return parseTensorOp(parser, state);
}

void ParameterOp::print(OpAsmPrinter &printer) {
  printer << " " << getLabelAttr() << " " << getInit();
  if (!getInitArguments().empty()) {
    llvm::interleaveComma(getInitArguments(), printer << "(",
                          [&](double value) { printReal(printer, value); });
    printer << ")";
  }
  printer << (getFrozen() ? " frozen" : "");
  printer.printOptionalAttrDict(
      (*this)->getDiscardableAttrDictionary().getValue());
  printer << " : " << getType();
}

LogicalResult ParameterOp::verify() {
  bool isRandom = getInit() == "uniform" || getInit() == "normal";
  size_t expectedCount = isRandom ? 2 : getInit() == "constant";
  if (getInitArguments().size() != expectedCount)
    return emitOpError() << "has " << getInitArguments().size()
                         << " arguments for the initializer '" << getInit()
                         << "'; expected " << expectedCount;
  if (!getFrozen() && !getType().getElementType().isF32())
    return emitOpError() << "has element type " << getType().getElementType()
                         << ", but must be f32, or frozen; to train in half "
                            "precision, set the strategy's \"precision\"";
  return success();
}

/// Emits the parameter's initial values.
Arrays ParameterOp::lower(Emitter &emitter) {
  ArrayRef<double> arguments = getInitArguments();
  if (arguments.size() < 2)
    return {emitter.getBuilder().createConstant(
        emitter.getLocalShape(getResult()), getType().getElementType(),
        arguments.empty() ? getInit() == "ones" : arguments[0])};
  // Emits uniform samples in the open interval (0, 1).
  auto emitUniform = [&](uint64_t streamOffset) {
    Array bits = emitter.emitRandomBits(
        exec::Function::Random24, emitter.emitGlobalIndices(getResult()),
        llvm::xxh3_64bits(getLabel()) + streamOffset);
    return convert(maximum(bits, 1), emitter.getBuilder().getF32Type()) *
           0x1p-24;
  };
  if (getInit() == "uniform")
    return {fma(emitUniform(0), arguments[1] - arguments[0], arguments[0])};
  // The Box-Muller transform.
  Array normal = sqrt(log(emitUniform(0)) * -2) *
                 cos(emitUniform(1) * (2 * std::numbers::pi));
  return {fma(normal, arguments[1], arguments[0])};
}

OpSpec ParameterOp::sample(Sampler &sampler) {
  std::string label =
      "w" + std::to_string(sampler.sampleInteger(0, int64_t{1} << 40));
  return {{},
          {{"label", sampler.getStringAttr(label)},
           {"init",
            sampler.getStringAttr(sampler.sampleBool() ? "uniform" : "normal")},
           {"init_arguments", sampler.getDenseF64ArrayAttr({-0.25, 0.75})}},
          sampler.getF32Type(),
          dist::getGlobalShape(sampler.sampleTensor())};
}

//===----------------------------------------------------------------------===//
// InputOp, ConstantOp and IotaOp
//===----------------------------------------------------------------------===//

OpSpec InputOp::sample(Sampler &sampler) {
  std::string label =
      "x" + std::to_string(sampler.sampleInteger(0, int64_t{1} << 40));
  return {{},
          {{"label", sampler.getStringAttr(label)}},
          sampler.getF32Type(),
          dist::getGlobalShape(sampler.sampleTensor())};
}

ParseResult ConstantOp::parse(OpAsmParser &parser, OperationState &state) {
  double value = 0;
  if (parseReal(parser, value))
    return failure();
  state.addAttribute("value", parser.getBuilder().getF64FloatAttr(value));
  return parseTensorOp(parser, state);
}

void ConstantOp::print(OpAsmPrinter &printer) {
  printReal(printer << " ", getValue());
  printer.printOptionalAttrDict(
      (*this)->getDiscardableAttrDictionary().getValue());
  printer << " : " << getType();
}

Arrays ConstantOp::lower(Emitter &emitter) {
  return {emitter.getBuilder().createConstant(
      emitter.getLocalShape(getResult()), getType().getElementType(),
      getValue())};
}

OpSpec ConstantOp::sample(Sampler &sampler) {
  return {{},
          {{"value", sampler.getF64FloatAttr(0.625)}},
          sampler.getF32Type(),
          dist::getGlobalShape(sampler.sampleTensor())};
}

LogicalResult IotaOp::verify() { return verifyDims(*this, getDim()); }

Arrays IotaOp::lower(Emitter &emitter) {
  Shape shape = emitter.getLocalShape(getResult()), iotaShape(shape.size(), 1);
  int64_t dim = normalizeDim(getDim(), getResult());
  iotaShape[dim] = shape[dim];
  Type type = getType().getElementType();
  Array indices = emitter.emitGlobalIndices(
      {{getResult(), dim}},
      type.isFloat() ? emitter.getBuilder().getI64Type() : type);
  return {broadcast(reshape(indices, iotaShape), shape)};
}

OpSpec IotaOp::sample(Sampler &sampler) {
  Value shapeSource = sampler.sampleTensor(1);
  return {{},
          {{"dim", sampler.getI64IntegerAttr(sampler.sampleDim(shapeSource))}},
          sampler.getF32Type(),
          dist::getGlobalShape(shapeSource)};
}

} // namespace meshwright::nn
