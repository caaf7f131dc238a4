#include "test/unit/runtime/Conformance.h"

#include <cmath>

namespace meshwright::test {
namespace {

/// The setup and the check of one launch.
struct LaunchCase {
  std::function<void(Executor &)> writeInputs, checkResult;
};

RankTest combineCases(const ProgramBuilder &builder,
                      std::vector<LaunchCase> cases) {
  return {builder.buildProgram(),
          [cases = std::move(cases)](Executor &executor) {
            for (const LaunchCase &launchCase : cases)
              launchCase.writeInputs(executor);
            executor.run(Section::Step);
            for (const LaunchCase &launchCase : cases)
              launchCase.checkResult(executor);
          }};
}

/// Returns small integers, so that sums are exact in every type.
std::vector<float> createRankInput(int rank, int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = static_cast<float>((i * (rank + 2) + i / 11 + rank) % 13);
  return values;
}

std::vector<float> computeExpectedResult(const Collective &call,
                                         const std::vector<int32_t> &group,
                                         int64_t position, int64_t count) {
  std::vector<float> result;
  for (int32_t member : group) {
    std::vector<float> values = createRankInput(member, count);
    if (result.empty() || call.kind == CollectiveKind::AllGather) {
      result.insert(result.end(), values.begin(), values.end());
      continue;
    }
    for (int64_t i = 0; i < count; ++i)
      result[i] = call.reduction == ReductionKind::Sum ? result[i] + values[i]
                  : call.reduction == ReductionKind::Max
                      ? std::max(result[i], values[i])
                      : std::min(result[i], values[i]);
  }
  if (call.kind != CollectiveKind::ReduceScatter)
    return result;
  int64_t shardSize = count / std::ssize(group);
  return {result.begin() + position * shardSize,
          result.begin() + (position + 1) * shardSize};
}

LaunchCase addCollective(ProgramBuilder &builder, const Collective &call,
                         int64_t shardSize, bool inPlace) {
  std::vector<std::vector<int32_t>> groups;
  std::vector<int64_t> positions;
  for (int rank = 0; rank < builder.program.rankCount; ++rank) {
    groups.push_back(
        builder.program.processGroups[builder.getRankProgram().resolveValue(
            call.groupIndex, rank)]);
    positions.push_back(std::ranges::find(groups.back(), rank) -
                        groups.back().begin());
  }
  int64_t shardBytes = shardSize * getElementByteWidth(call.type);
  auto allocateOperand = [&](CollectiveKind fullSizeKind) {
    return builder.allocate(
        shardBytes * (call.kind == fullSizeKind ? std::ssize(groups[0]) : 1));
  };
  Buffer source = allocateOperand(CollectiveKind::ReduceScatter);
  Buffer result = allocateOperand(CollectiveKind::AllGather);
  // In place, the smaller operand is this rank's shard of the larger one.
  auto getRankBuffer = [=](int rank, Buffer buffer, Buffer other) {
    if (inPlace && buffer.bytes < other.bytes)
      buffer.offset = other.offset + positions[rank] * shardBytes;
    else if (inPlace && buffer.bytes == other.bytes)
      buffer.offset = source.offset;
    return buffer;
  };
  Operand sourceOperand = source.asInput(), resultOperand = result.asOutput();
  sourceOperand.offset = builder.createRankDependentInt(
      [&](int rank) { return getRankBuffer(rank, source, result).offset; });
  resultOperand.offset = builder.createRankDependentInt(
      [&](int rank) { return getRankBuffer(rank, result, source).offset; });
  std::string label =
      std::format("collective {}", builder.program.launchLabels.size());
  builder.addLaunch(Section::Gradients, call, {sourceOperand, resultOperand},
                    Stream::Communication, label);

  int64_t count = source.bytes / getElementByteWidth(call.type);
  return {[=](Executor &executor) {
            int rank = executor.getTransport().getRank();
            writeFloats(executor, getRankBuffer(rank, source, result),
                        call.type, createRankInput(rank, count));
          },
          [=](Executor &executor) {
            int rank = executor.getTransport().getRank();
            checkOnRank(readFloats(executor,
                                   getRankBuffer(rank, result, source),
                                   call.type) ==
                            computeExpectedResult(call, groups[rank],
                                                  positions[rank], count),
                        label);
          }};
}

/// The message exceeds a socket buffer, so a send cannot finish before its
/// receive starts.
LaunchCase addRingExchange(ProgramBuilder &builder) {
  constexpr int64_t kCount = 300'000;
  int rankCount = builder.program.rankCount;
  Buffer sent = builder.allocate(kCount * 4),
         received = builder.allocate(kCount * 4);
  builder.addLaunch(Section::Update,
                    Exchange{{builder.createRankDependentInt([&](int rank) {
                                return (rank + 1) % rankCount;
                              }),
                              builder.createRankDependentInt([&](int rank) {
                                return (rank + rankCount - 1) % rankCount;
                              })}},
                    {sent.asInput(), received.asOutput()});
  return {[=](Executor &executor) {
            writeBuffer(
                executor, sent,
                createRankInput(executor.getTransport().getRank(), kCount));
          },
          [=](Executor &executor) {
            int previous =
                (executor.getTransport().getRank() + rankCount - 1) % rankCount;
            checkOnRank(readBuffer<float>(executor, received) ==
                            createRankInput(previous, kCount),
                        "the ring");
          }};
}

int64_t getElementIndex(MatrixStrides strides, int64_t batch, int64_t row,
                        int64_t column) {
  return batch * strides.batch + row * strides.row + column * strides.column;
}

LaunchCase addMatmul(ProgramBuilder &builder, const Matmul &call,
                     Stream stream) {
  auto getSpanSize = [&](MatrixStrides strides, int64_t rows, int64_t columns) {
    return getElementIndex(strides, call.batchSize - 1, rows - 1, columns - 1) +
           1;
  };
  std::array values{
      generateRandomValues(getSpanSize(call.a, call.m, call.k), 1),
      generateRandomValues(getSpanSize(call.b, call.k, call.n), 2),
      generateRandomValues(getSpanSize(call.c, call.m, call.n), 3),
      generateRandomValues(call.n, 4)};
  std::array types{call.aType, call.bType, call.resultType, call.resultType};
  std::array<Buffer, 4> buffers;
  for (size_t i = 0; i < buffers.size(); ++i)
    buffers[i] =
        builder.allocate(std::ssize(values[i]) * getElementByteWidth(types[i]));
  std::vector operands{buffers[0].asInput(), buffers[1].asInput(),
                       buffers[2].asInputOutput()};
  if (call.hasBias)
    operands.push_back(buffers[3].asInput());
  std::string label =
      std::format("matmul {}", builder.program.launchLabels.size());
  builder.addLaunch(Section::Gradients, call, operands, stream, label);

  // The padding of c must keep its values too.
  const auto &[a, b, c, bias] = values;
  std::vector<float> expected = c;
  for (int64_t batchIndex = 0; batchIndex < call.batchSize; ++batchIndex) {
    for (int64_t i = 0; i < call.m * call.n; ++i) {
      auto [row, column] = std::div(i, call.n);
      float &sum = expected[getElementIndex(call.c, batchIndex, row, column)];
      sum = (call.accumulate ? sum : 0) + (call.hasBias ? bias[column] : 0);
      for (int64_t k = 0; k < call.k; ++k)
        sum += a[getElementIndex(call.a, batchIndex, row, k)] *
               b[getElementIndex(call.b, batchIndex, k, column)];
    }
  }
  return {[=](Executor &executor) {
            for (size_t i = 0; i < buffers.size(); ++i)
              writeFloats(executor, buffers[i], types[i], values[i]);
          },
          [=](Executor &executor) {
            std::vector<float> actual =
                readFloats(executor, buffers[2], call.resultType);
            float tolerance = call.resultType == ElementType::F32 ? 0 : 0x1p-7F;
            for (size_t i = 0; i < actual.size(); ++i)
              checkOnRank(std::abs(actual[i] - expected[i]) <=
                              tolerance * (std::abs(expected[i]) + 2),
                          label);
          }};
}

} // namespace

RankFunction RankTest::getRankFunction() const {
  return [this](const Rank &rank) {
    Executor executor(program, rank, {.poisonArenas = true});
    runOnRank(executor);
  };
}

RankTest createCommunicationTest(Device device, int rankCount) {
  using enum CollectiveKind;
  ProgramBuilder builder(device, rankCount);
  std::vector<LaunchCase> cases;
  for (ElementType type :
       {ElementType::F32, ElementType::BF16, ElementType::F16, ElementType::I64,
        ElementType::I32, ElementType::Bool})
    for (ReductionKind reduction :
         {ReductionKind::Sum, ReductionKind::Max, ReductionKind::Min})
      cases.push_back(
          addCollective(builder, {AllReduce, reduction, type}, 5, false));

  int size = rankCount % 2 == 0 ? 2 : rankCount;
  for (int first = 0; first < rankCount; first += size) {
    std::vector<int32_t> reversed;
    for (int i = size - 1; i >= 0; --i)
      reversed.push_back(first + i);
    builder.addGroup(reversed);
  }
  RankDependentInt subgroup =
      builder.createRankDependentInt([&](int rank) { return 1 + rank / size; });
  for (CollectiveKind kind : {AllReduce, AllGather, ReduceScatter}) {
    for (bool inPlace : {false, true}) {
      cases.push_back(addCollective(
          builder, {.kind = kind, .groupIndex = subgroup}, 3, inPlace));
      cases.push_back(addCollective(
          builder, {kind}, kind == AllReduce ? 300'001 : 70'001, inPlace));
    }
  }
  cases.push_back(addRingExchange(builder));
  return combineCases(builder, std::move(cases));
}

RankTest createMatmulTest(Device device, ElementType inputType,
                          ElementType resultType) {
  ProgramBuilder builder(device, 1);
  std::vector<LaunchCase> cases;
  struct Shape {
    int64_t batch, m, n, k, padding;
  };
  for (Shape shape : {Shape{1, 64, 72, 80, 0},
                      {3, 5, 7, 9, 3},
                      {4, 32, 40, 56, 8},
                      {1, 1, 6, 4, 0},
                      {2, 3, 1, 1, 0}}) {
    for (int variant = 0; variant < 4; ++variant) {
      auto createStrides = [&](int64_t rows, int64_t columns, bool transposed) {
        int64_t leading = (transposed ? rows : columns) + shape.padding;
        return transposed ? MatrixStrides{leading * columns, 1, leading}
                          : MatrixStrides{leading * rows, leading, 1};
      };
      int64_t epilogue = variant + shape.batch;
      Matmul call{shape.batch,
                  shape.m,
                  shape.n,
                  shape.k,
                  inputType,
                  inputType,
                  resultType,
                  createStrides(shape.m, shape.k, variant & 1),
                  createStrides(shape.k, shape.n, variant & 2),
                  createStrides(shape.m, shape.n, false),
                  (epilogue & 1) != 0,
                  (epilogue & 2) != 0};
      if (variant == 3)
        call.b.batch = 0;
      cases.push_back(
          addMatmul(builder, call,
                    variant & 1 ? Stream::AuxiliaryCompute : Stream::Compute));
    }
  }
  return combineCases(builder, std::move(cases));
}

} // namespace meshwright::test
