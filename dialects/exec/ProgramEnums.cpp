// Converts between the enums of the exec dialect and of the program format.

#include "dialects/exec/Exec.h"

namespace meshwright::exec {

program::ReductionKind toProgramEnum(Combiner value) {
  switch (value) {
  case Combiner::Sum:
    return program::ReductionKind::Sum;
  case Combiner::Max:
    return program::ReductionKind::Max;
  case Combiner::Min:
    return program::ReductionKind::Min;
  }
  llvm_unreachable("invalid Combiner");
}

Combiner toCombiner(program::ReductionKind reduction) {
  switch (reduction) {
  case program::ReductionKind::Sum:
    return Combiner::Sum;
  case program::ReductionKind::Max:
    return Combiner::Max;
  case program::ReductionKind::Min:
    return Combiner::Min;
  }
  llvm_unreachable("invalid ReductionKind");
}

program::CollectiveKind toProgramEnum(CollectiveKind value) {
  switch (value) {
  case CollectiveKind::AllReduce:
    return program::CollectiveKind::AllReduce;
  case CollectiveKind::AllGather:
    return program::CollectiveKind::AllGather;
  case CollectiveKind::ReduceScatter:
    return program::CollectiveKind::ReduceScatter;
  }
  llvm_unreachable("invalid CollectiveKind");
}

program::Stream toProgramEnum(Stream value) {
  switch (value) {
  case Stream::Compute:
    return program::Stream::Compute;
  case Stream::AuxiliaryCompute:
    return program::Stream::AuxiliaryCompute;
  case Stream::SmallKernels:
    return program::Stream::SmallKernels;
  case Stream::Communication:
    return program::Stream::Communication;
  case Stream::Copy:
    return program::Stream::Copy;
  case Stream::Host:
    return program::Stream::Host;
  }
  llvm_unreachable("invalid Stream");
}

program::Role toProgramEnum(Role value) {
  switch (value) {
  case Role::Input:
    return program::Role::Input;
  case Role::Output:
    return program::Role::Output;
  case Role::Weight:
    return program::Role::Weight;
  case Role::OptimizerState:
    return program::Role::OptimizerState;
  case Role::Counter:
    return program::Role::Counter;
  case Role::Gradient:
    return program::Role::Gradient;
  case Role::Statistic:
    return program::Role::Statistic;
  }
  llvm_unreachable("invalid Role");
}

} // namespace meshwright::exec
