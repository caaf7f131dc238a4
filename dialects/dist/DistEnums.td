// The enumerations of the strategy attributes. Each case is spelled as in a
// strategy file.

#ifndef MESHWRIGHT_DIALECTS_DIST_DISTENUMS_TD
#define MESHWRIGHT_DIALECTS_DIST_DISTENUMS_TD

include "mlir/IR/EnumAttr.td"

// `cases` holds a `[C++ name, spelling]` pair for each enumerator.
class Dist_Enum<string name, string summary, list<list<string>> cases>
    : I32Enum<name, summary, !foreach(i, !range(cases),
                                      I32EnumCase<cases[i][0], i, cases[i][1]>)> {
  let cppNamespace = "::meshwright::dist";
}

def Dist_DeviceKind : Dist_Enum<"DeviceKind", "device",
    [["Cpu", "cpu"], ["Cuda", "cuda"]]>;

def Dist_GpuArchitectureKind : Dist_Enum<"GpuArchitectureKind", "GPU architecture",
    [["Sm80", "sm_80"], ["Sm90", "sm_90"]]>;

def Dist_PrecisionKind : Dist_Enum<"PrecisionKind", "matmul precision",
    [["F32", "f32"], ["TF32", "tf32"], ["BF16", "bf16"], ["F16", "f16"], ["FP8", "fp8"]]>;

def Dist_OptimizerKind : Dist_Enum<"OptimizerKind", "optimizer type",
    [["Sgd", "sgd"], ["Adam", "adam"], ["AdamW", "adamw"],
     ["RmsProp", "rmsprop"], ["Adagrad", "adagrad"],
     ["Adafactor", "adafactor"], ["Muon", "muon"], ["Custom", "custom"]]>;

def Dist_LrAdjustmentKind : Dist_Enum<"LrAdjustmentKind", "Muon's learning rate adjustment",
    [["Original", "original"], ["MatchRmsAdamW", "match_rms_adamw"]]>;

def Dist_DecayKind : Dist_Enum<"DecayKind", "learning rate decay",
    [["None", "none"], ["Linear", "linear"], ["Cosine", "cosine"]]>;

def Dist_ScheduleKind : Dist_Enum<"ScheduleKind", "pipeline schedule",
    [["GPipe", "gpipe"], ["OneForwardOneBackward", "1f1b"],
     ["Interleaved", "interleaved"], ["ZeroBubble", "zero-bubble"],
     ["ZeroBubbleV", "zero-bubble-v"]]>;

#endif // MESHWRIGHT_DIALECTS_DIST_DISTENUMS_TD
