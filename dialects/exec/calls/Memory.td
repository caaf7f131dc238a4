// The library calls that copy and clear memory.

#ifndef MESHWRIGHT_DIALECTS_EXEC_CALLS_MEMORY_TD
#define MESHWRIGHT_DIALECTS_EXEC_CALLS_MEMORY_TD

include "dialects/exec/ExecBase.td"


def Exec_CopyOp : Exec_LibraryOp<"copy", ["getRequiredStream"], [AllTypesMatch<["source", "result"]>]> {
  let summary = "Copies from device to host if `to_host`, otherwise from host to device";
  let arguments = (ins Exec_Array:$source, UnitAttr:$toHost);
  let results = (outs Exec_Array:$result);
  let hasVerifier = 0;
  let assemblyFormat = "$source (`to_host` $toHost^)? attr-dict `:` type($source)";
}

def Exec_ZeroOp : Exec_LibraryOp<"zero", ["supportsLayout"]> {
  let summary = "A memset to zero";
  let results = (outs Exec_Array:$result);
  let hasVerifier = 0;
  let assemblyFormat = "attr-dict `:` type($result)";
}

#endif // MESHWRIGHT_DIALECTS_EXEC_CALLS_MEMORY_TD
