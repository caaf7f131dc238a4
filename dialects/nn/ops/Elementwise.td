// Element-wise ops, each defined by a forward and a backward expression.

#ifndef MESHWRIGHT_DIALECTS_NN_OPS_ELEMENTWISE_TD
#define MESHWRIGHT_DIALECTS_NN_OPS_ELEMENTWISE_TD

include "dialects/nn/NnBase.td"

// An element-wise op with NumPy's broadcasting. Its fields are C++ fragments:
//   forward         The result, from the arrays `x` and, for a binary op, `other`.
//   backward        The operands' gradients. May also use the result `y` and its
//                   gradient `dy`.
//   linearOperands  The sets of operands whose partial sums the op propagates.
//   sample          The fields of an `OpSpec`, from `sampler` and a random f32
//                   tensor `x`.
class Nn_ElementwiseOp<string mnemonic, list<Trait> traits = []>
    : Nn_Op<mnemonic, !listconcat([PointwiseFormula], traits)> {
  code forward = ?;
  code backward = "";
  code linearOperands = "";
  code sample = ?;
  defvar loadOperands = [{
    [[maybe_unused]] Array x = emitter.getLocalArray((*this)->getOperand(0));
    [[maybe_unused]] Array other = emitter.getLocalArray((*this)->getOperands().back());
  }];
  let definitions = [{
    ShardingRule $cppClass::getRule() {
      return getElementwiseRule(*this, {}] # linearOperands # [{});
    }
    Arrays $cppClass::lower(Emitter &emitter) {
      }] # loadOperands # [{
      return {}] # forward # [{};
    }
    Arrays $cppClass::lowerGradient(Emitter &emitter, ArrayRef<Array> gradients) {
      }] # loadOperands # [{
      [[maybe_unused]] Array y = emitter.getLocalArray(getResult()), dy = gradients.front();
      return {}] # backward # [{};
    }
    OpSpec $cppClass::sample(Sampler &sampler) {
      [[maybe_unused]] ::mlir::Value x = sampler.sampleTensor();
      return {}] # sample # [{};
    }
  }];
}

//===----------------------------------------------------------------------===//
// Unary ops
//===----------------------------------------------------------------------===//

class Nn_UnaryOp<string mnemonic, string opSummary, code forwardCode, code backwardCode,
                 code sampleOperand = "x", Type type = Nn_FloatTensor<>>
    : Nn_ElementwiseOp<mnemonic, [SameOperandsAndResultElementType]> {
  let summary = opSummary;
  let arguments = (ins type:$input);
  let results = (outs type:$result);
  let forward = forwardCode;
  let backward = backwardCode;
  let sample = "{" # sampleOperand # "}";
}

let linearOperands = "{0}" in
def Nn_NegateOp : Nn_UnaryOp<"negate", "-x", "-x", "-dy", "x", Nn_NumericTensor<>>;
def Nn_AbsOp : Nn_UnaryOp<"abs", "|x|", "abs(x)",
    "select(x > 0, dy, select(x < 0, -dy, 0))", "x", Nn_NumericTensor<>>;
def Nn_SquareOp : Nn_UnaryOp<"square", "x * x", "x * x", "dy * (2 * x)">;
def Nn_SqrtOp : Nn_UnaryOp<"sqrt", "Square root", "sqrt(x)", "dy / (2 * y)",
    "sampler.mapToPositive(x)">;
def Nn_RsqrtOp : Nn_UnaryOp<"rsqrt", "Reciprocal square root", "1 / sqrt(x)",
    "dy * (-0.5 * y * y * y)", "sampler.mapToPositive(x)">;
def Nn_ExpOp : Nn_UnaryOp<"exp", "Exponential", "exp(x)", "dy * y",
    "sampler.mapToBounded(x)">;
def Nn_LogOp : Nn_UnaryOp<"log", "Natural logarithm", "log(x)", "dy / x",
    "sampler.mapToPositive(x)">;
def Nn_SinOp : Nn_UnaryOp<"sin", "Sine", "sin(x)", "dy * cos(x)">;
def Nn_CosOp : Nn_UnaryOp<"cos", "Cosine", "cos(x)", "-dy * sin(x)">;
def Nn_TanhOp : Nn_UnaryOp<"tanh", "Hyperbolic tangent", "tanh(x)",
    "dy * fma(-y, y, 1)">;
def Nn_ErfOp : Nn_UnaryOp<"erf", "The error function", "erf(x)",
    "dy * (M_2_SQRTPI * exp(-x * x))">;
def Nn_SigmoidOp : Nn_UnaryOp<"sigmoid", "1 / (1 + exp(-x))", "sigmoid(x)",
    "dy * (y * (1 - y))">;
def Nn_ReluOp : Nn_UnaryOp<"relu", "max(x, 0)", "maximum(x, 0)",
    "select(y <= 0, 0, dy)">;
def Nn_SiluOp : Nn_UnaryOp<"silu", "x * sigmoid(x)", "x * sigmoid(x)",
    "dy * (sigmoid(x) * fma(x, 1 - sigmoid(x), 1))">;
def Nn_SoftplusOp : Nn_UnaryOp<"softplus", "log(1 + exp(x))",
    "maximum(x, 0) + log1p(exp(-abs(x)))", "dy * sigmoid(x)">;
def Nn_NotOp : Nn_UnaryOp<"not", "Logical not", "~x", "",
    "sampler.sampleMask(dist::getGlobalShape(x))", Nn_MaskTensor>;

def Nn_GeluOp : Nn_UnaryOp<"gelu", "The Gaussian error linear unit",
    "x * emitGeluCdf(x, getApproximate())", "dy * emitGeluDerivative(x, getApproximate())"> {
  let arguments = (ins Nn_FloatTensor<>:$input,
      Nn_DefaultValuedAttr<Nn_KeywordAttr<["none", "tanh"]>, "\"none\"">:$approximate);
  let sample = [{
    {x}, {{"approximate", sampler.getStringAttr(sampler.sampleBool() ? "tanh" : "none")}}
  }];
}

def Nn_ScaleOp : Nn_UnaryOp<"scale", "Multiplies by the constant `by`", "x * getBy()",
    "dy * getBy()"> {
  let arguments = (ins Nn_FloatTensor<>:$input, Nn_Real:$by);
  let linearOperands = "{0}";
  let sample = [{ {x}, {{"by", sampler.getF64FloatAttr(-0.75)}} }];
}

def Nn_PowOp : Nn_UnaryOp<"pow", "Raises to the constant power `exponent`",
    "power(x, getExponent())",
    "dy * (getExponent() * power(x, getExponent() ? getExponent() - 1 : 0))"> {
  let arguments = (ins Nn_FloatTensor<>:$input, Nn_Real:$exponent);
  let sample = [{
    {sampler.mapToPositive(x)}, {{"exponent", sampler.getF64FloatAttr(sampler.sampleInteger(-4, 6) / 2.0)}}
  }];
}

def Nn_DropoutOp : Nn_ElementwiseOp<"dropout",
    [AllElementTypesMatch<["input", "result"]>, HasDropout]> {
  let summary = "Zeroes each element with probability p, and scales the rest";
  let description = [{
    The mask is a function of the seed, the step, the op and the element's
    global index, so it is the same under every plan. The compiler sets `stream`.
    For packed tokens it adds `rows`, [..., 1]: the global index of each row.
  }];
  let arguments = (ins Nn_FloatTensor<>:$input, Optional<Nn_IndexTensor>:$rows,
                       Nn_DefaultValuedAttr<Nn_Probability, "0.5">:$p,
                       Nn_DefaultValuedAttr<Nn_Integer, "0">:$stream);
  let results = (outs Nn_FloatTensor<>:$result);
  let forward = "emitter.emitDropout(x, emitDropoutIndices(emitter, getResult(), getRows()), getP(), getStream())";
  let backward = "emitter.emitDropout(dy, emitDropoutIndices(emitter, getResult(), getRows()), getP(), getStream())";
  let linearOperands = "{0}";
  let sample = [{ {x}, {{"p", sampler.getF64FloatAttr(0.25)}} }];
}

def Nn_CastOp : Nn_ElementwiseOp<"cast"> {
  let summary = "Converts to the result's element type";
  let arguments = (ins Nn_AnyTensor<>:$input);
  let results = (outs Nn_AnyTensor<>:$result);
  let forward = "x";
  let backward = "dy";
  let linearOperands = "getCastLinearOperands(*this)";
  let sample = "{sampler.sampleMask(dist::getGlobalShape(x))}, {}, sampler.getF32Type()";
}

def Nn_DetachOp : Nn_Op<"detach", [SameOperandsAndResultElementType],
    ["lower", "lowerGradient", "isDifferentiable"]> {
  let summary = "Returns `input`; the gradient flows only to `surrogate`, if given";
  let arguments = (ins Nn_FloatTensor<>:$input, Optional<Nn_FloatTensor<>>:$surrogate);
  let results = (outs Nn_FloatTensor<>:$result);
}

//===----------------------------------------------------------------------===//
// Binary and ternary ops
//===----------------------------------------------------------------------===//

class Nn_BinaryOp<string mnemonic, string opSummary, code forwardCode, code backwardCode, code linearSets = "",
                  Type type = Nn_NumericTensor<>>
    : Nn_ElementwiseOp<mnemonic, [SameOperandsAndResultElementType]> {
  let summary = opSummary;
  let arguments = (ins type:$lhs, type:$rhs);
  let results = (outs type:$result);
  let forward = forwardCode;
  let backward = backwardCode;
  let linearOperands = linearSets;
  let sample = "sampler.sampleBool() ? OpSpec{{x, sampler.sampleBroadcastableTensor(x)}} : OpSpec{{sampler.sampleBroadcastableTensor(x), x}}";
}

def Nn_AddOp : Nn_BinaryOp<"add", "a + b", "x + other", "dy, dy", "{0, 1}">;
def Nn_SubtractOp : Nn_BinaryOp<"subtract", "a - b", "x - other", "dy, -dy",
    "{0, 1}">;
def Nn_MultiplyOp : Nn_BinaryOp<"multiply", "a * b", "x * other",
    "dy * other, dy * x", "{0}, {1}">;
def Nn_DivideOp : Nn_BinaryOp<"divide", "a / b", "x / other",
    "dy / other, -dy * y / other", "{0}", Nn_FloatTensor<>> {
  let sample = "{x, sampler.mapToPositive(sampler.sampleBroadcastableTensor(x))}";
}
def Nn_MaximumOp : Nn_BinaryOp<"maximum", "Element-wise maximum; ties share the gradient",
    "maximum(x, other)", "dy * emitMaxGradientMask(x, other), dy * emitMaxGradientMask(other, x)">;
def Nn_MinimumOp : Nn_BinaryOp<"minimum", "Element-wise minimum; ties share the gradient",
    "minimum(x, other)", "dy * emitMaxGradientMask(other, x), dy * emitMaxGradientMask(x, other)">;

let sample = [{
  {sampler.sampleMask(dist::getGlobalShape(x)), sampler.sampleMask(sampler.sampleBroadcastableShape(dist::getGlobalShape(x)))}
}] in {
  def Nn_AndOp : Nn_BinaryOp<"and", "Logical and", "x & other", "", "", Nn_MaskTensor>;
  def Nn_OrOp : Nn_BinaryOp<"or", "Logical or", "x | other", "", "", Nn_MaskTensor>;
}

def Nn_CompareOp : Nn_ElementwiseOp<"compare", [SameOperandsElementType]> {
  let summary = "Compares two tensors";
  let arguments = (ins Nn_AnyTensor<>:$lhs, Nn_AnyTensor<>:$rhs,
                       Nn_KeywordAttr<["eq", "ne", "lt", "le", "gt", "ge"]>:$is);
  let results = (outs Nn_MaskTensor:$result);
  let forward = "emitComparison(x, other, getIs())";
  let sample = [{
    {x, sampler.sampleBroadcastableTensor(x)}, {{"is", sampler.getStringAttr(sampler.sampleBool() ? "lt" : "ge")}},
    sampler.getI1Type()
  }];
}

def Nn_SelectOp : Nn_ElementwiseOp<"select",
    [AllElementTypesMatch<["yes", "no", "result"]>]> {
  let summary = "Selects `yes` where `condition` is true, and `no` elsewhere";
  let arguments = (ins Nn_MaskTensor:$condition, Nn_AnyTensor<>:$yes, Nn_AnyTensor<>:$no);
  let results = (outs Nn_AnyTensor<>:$result);
  let forward = "select(x, emitter.getLocalArray(getYes()), other)";
  let backward = "Array(), select(x, dy, 0), select(x, 0, dy)";
  let linearOperands = "{1, 2}";
  let sample = "{sampler.sampleMask(sampler.sampleBroadcastableShape(dist::getGlobalShape(x))), x, sampler.sampleBroadcastableTensor(x)}";
}

#endif // MESHWRIGHT_DIALECTS_NN_OPS_ELEMENTWISE_TD
