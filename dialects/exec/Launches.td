// Launches, the fragments that contain them, and the schedule of the fragments.

#ifndef MESHWRIGHT_DIALECTS_EXEC_LAUNCHES_TD
#define MESHWRIGHT_DIALECTS_EXEC_LAUNCHES_TD

include "dialects/exec/ExecBase.td"


def Exec_BeginFragmentOp : Exec_Op<"begin_fragment"> {
  let summary = "Starts a fragment, which ends at the next fragment or at the schedule";
  let description = [{
    Before `--fuse`, all fragments share one block, because one fragment may use
    a tensor of another, and fusion may recompute the tensor in either. `--fuse`
    converts each fragment to an `exec.fragment`.
  }];
  let arguments = (ins StrAttr:$label);
  let hasVerifier = 0;
  let assemblyFormat = "$label attr-dict";
}

def Exec_FragmentOp : Exec_Op<"fragment", [NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "A sequence of launches that the schedule runs as one task";
  let arguments = (ins StrAttr:$label);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$label attr-dict-with-keyword $region";
  let extraClassDeclaration = [{
    /// Returns the launches in order, including those in fused GEMMs.
    std::vector<LaunchOp> getLaunches();
  }];
}

def Exec_TaskAttr : Exec_StructAttr<"Task", "task"> {
  let summary = "One execution of the function's fragment with index `fragment`";
  let description = [{
    `--plan-memory` sets `frames`: the arena offset of each frame in this task.
  }];
  let parameters = (ins "int32_t":$fragment, DefaultValuedParameter<"int32_t", "0">:$micro_batch,
                        OptionalParameter<"::mlir::DenseI64ArrayAttr">:$frames);
}

def Exec_Tasks : TypedArrayAttrBase<Exec_TaskAttr, "tasks">;

def Exec_ScheduleOp : Exec_Op<"schedule"> {
  let summary = "The tasks of each section of a rank's program";
  let description = [{
    `--plan-memory` adds the size of each arena.
  }];
  let arguments = (ins Exec_Tasks:$initializeTasks, Exec_Tasks:$refreshWeightsTasks,
                       Exec_Tasks:$gradientTasks, Exec_Tasks:$updateTasks,
                       OptionalAttr<Exec_Integer>:$deviceArenaBytes, OptionalAttr<Exec_Integer>:$hostArenaBytes,
                       OptionalAttr<Exec_Integer>:$deviceStateBytes);
  let assemblyFormat = [{
    `initialize` $initializeTasks `refresh_weights` $refreshWeightsTasks `gradients` $gradientTasks
    `update` $updateTasks (`device_bytes` $deviceArenaBytes^)? (`host_bytes` $hostArenaBytes^)?
    (`device_state_bytes` $deviceStateBytes^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// Returns the tasks of all sections, in order.
    ::llvm::SmallVector<TaskAttr> getTasks();
    /// Replaces each of `getTasks()` with the corresponding element of `tasks`.
    void setTasks(::llvm::ArrayRef<::mlir::Attribute> tasks);
  }];
}

def Exec_LaunchOp : Exec_Op<"launch", [AttrSizedOperandSegments, NoTerminator, IsolatedFromAbove,
                                       ParentOneOf<["FragmentOp", "FusedGemmOp"]>]> {
  let summary = "Runs a kernel, or the library call in its region, on buffers";
  let description = [{
    There is one buffer access per buffer, in operand order: read, updated, then
    written. `reusable` lists pairs of operand indices, one written and one
    read, that may share memory.

    The operands of a library call are the block arguments, which correspond to
    the read and updated buffers. Its results are stored in the updated buffer
    if there is one, and otherwise in the written buffers.
  }];
  let arguments = (ins OptionalAttr<FlatSymbolRefAttr>:$kernel, Variadic<Exec_Buffer>:$read,
                       Variadic<Exec_Buffer>:$updated, Variadic<Exec_Buffer>:$written,
                       Exec_BufferAccesses:$bufferAccesses, DefaultValuedAttr<Exec_RankDependentInts, "{}">:$scalars,
                       DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$reusable, Exec_Stream:$stream);
  let regions = (region MaxSizedRegion<1>:$region);
  let hasVerifier = 0;
  let hasRegionVerifier = 1;
  let assemblyFormat = [{
    ($kernel^)? `on` $stream (`reads` `(` $read^ `:` type($read) `)`)?
    (`updates` `(` $updated^ `:` type($updated) `)`)?
    (`writes` `(` $written^ `:` type($written) `)`)? `at` $bufferAccesses
    (`scalars` $scalars^)? (`reusable` $reusable^)? attr-dict-with-keyword ($region^)?
  }];
  let extraClassDeclaration = [{
    bool readsOperand(unsigned index) {
      return index < getRead().size() + getUpdated().size();
    }
    bool writesOperand(unsigned index) { return index >= getRead().size(); }
    BufferAccessAttr getBufferAccess(unsigned index) {
      return ::llvm::cast<BufferAccessAttr>(getBufferAccesses()[index]);
    }
    /// Returns the op in the region, or null for the launch of a kernel.
    ::mlir::Operation *getLibraryCall() {
      return getRegion().empty() ? nullptr : &getRegion().front().front();
    }
  }];
}

def Exec_FusedGemmOp : Exec_Op<"fused_gemm",
    [NoTerminator, SingleBlock, NoRegionArguments, HasParent<"FragmentOp">]> {
  let summary = "A GEMM and its element-wise epilogue";
  let description = [{
    The region contains the launch of an `exec.matmul`, followed by the launch
    of a kernel that reads its result. That kernel also has a fused variant,
    which replaces both launches. The back end selects the faster variant by
    autotuning.
  }];
  let regions = (region SizedRegion<1>:$region);
  let hasVerifier = 0;
  let hasRegionVerifier = 1;
  let assemblyFormat = "attr-dict-with-keyword $region";
}

#endif // MESHWRIGHT_DIALECTS_EXEC_LAUNCHES_TD
