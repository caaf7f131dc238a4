// Implements `evaluate`: the loop over batches, the output file, and the
// padding of a partial last batch.

#include "program/Validate.h"
#include "runtime/Train.h"
#include "runtime/ranks/Agreement.h"
#include "runtime/session/OutputPath.h"
#include "runtime/session/RankSession.h"
#include "support/Format.h"

#include <cmath>

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

/// The result of one batch. `outputs` is empty except on rank 0.
struct BatchResult {
  Report metrics;
  std::vector<std::vector<std::byte>> outputs;
};

class EvaluationLoop {
public:
  EvaluationLoop(RankSession &session, const Dataset &dataset,
                 const EvaluateOptions &options)
      : session(session), program(session.getExecutor().getProgram()),
        transport(session.getExecutor().getTransport()), dataset(dataset),
        options(options),
        stepCount(options.fullEpoch ? dataset.getStepsPerEpoch()
                                    : options.steps) {
    if (stepCount == dataset.getStepsPerEpoch())
      partialBatchSize = dataset.getSampleCount() % dataset.getBatchSize();
    for (int32_t i = 0; i < std::ssize(program.tensors); ++i)
      if (program.tensors[i].role == Role::Output && !options.output.empty())
        outputs.push_back(i);
  }

  double runEvaluation() {
    runOnAllRanks(transport, "creating the output",
                  [&] { createOutputFile(); });
    // Evaluate the partial batch first, so that a failure wastes no work.
    std::optional<BatchResult> partialBatch;
    if (partialBatchSize > 0)
      partialBatch = evaluatePartialBatch();
    double lossSum = 0, weightSum = 0;
    for (int64_t step = 0; step < stepCount; ++step) {
      Clock::time_point start = Clock::now();
      bool isPartial = partialBatch && step + 1 == stepCount;
      BatchResult result =
          isPartial ? *partialBatch : evaluateBatch(dataset, step);
      double weight = isPartial ? getPartialBatchFraction() : 1;
      lossSum += weight * result.metrics.loss;
      weightSum += weight;
      if (transport.getRank() == 0 && options.onStep)
        options.onStep({step + 1, stepCount, result.metrics,
                        Seconds(Clock::now() - start).count()});
      for (size_t i = 0; i < result.outputs.size(); ++i) {
        const Tensor &tensor = program.tensors[outputs[i]];
        Bytes bytes = result.outputs[i];
        file->write(i, step * std::ssize(bytes),
                    isPartial && isBatched(tensor)
                        ? bytes.first(bytes.size() / dataset.getBatchSize() *
                                      partialBatchSize)
                        : bytes);
      }
    }
    if (file)
      file->commit();
    return lossSum / weightSum;
  }

private:
  double getPartialBatchFraction() const {
    return static_cast<double>(partialBatchSize) /
           static_cast<double>(dataset.getBatchSize());
  }

  bool isBatched(const Tensor &output) const {
    return !output.shape.empty() &&
           output.shape[0] % dataset.getBatchSize() == 0;
  }

  void createOutputFile() {
    if (options.output.empty() || transport.getRank() != 0)
      return;
    std::vector<SafetensorsWriter::Entry> entries;
    for (int32_t index : outputs) {
      const Tensor &tensor = program.tensors[index];
      if (!computeCheckedProduct(std::array{getSizeInBytes(tensor), stepCount}))
        throwInputError(options.output.native(),
                        "\"{}\" would exceed 2^48 bytes in {} steps",
                        tensor.name, stepCount);
      std::vector<int64_t> shape =
          tensor.shape.empty() ? std::vector<int64_t>{1} : tensor.shape;
      shape[0] =
          partialBatchSize > 0 && isBatched(tensor)
              ? shape[0] / dataset.getBatchSize() * dataset.getSampleCount()
              : shape[0] * stepCount;
      entries.push_back({tensor.name, tensor.type, std::move(shape)});
    }
    file.emplace(options.output, entries);
  }

  BatchResult evaluateBatch(const Dataset &source, int64_t step) {
    session.feedBatch("reading a batch", 0,
                      [&] { session.getExecutor().feed(source, step); });
    session.enqueueStep();
    BatchResult result{session.takeMetrics().back()};
    session.finishSteps();
    for (int32_t index : outputs)
      if (auto bytes = session.getGatherer().gatherGlobalTensor(index); file)
        result.outputs.push_back(std::move(bytes));
    return result;
  }

  /// Evaluates the last batch padded with copies of `sample`, and removes the
  /// padding's contribution from the loss and the outputs.
  ///
  /// With a fraction f of real samples, a mean or a sum over samples is
  /// f * real + (1 - f) * padding. A batch of only padding gives `padding`.
  BatchResult evaluateWithPadding(int64_t sample) {
    Dataset padded = dataset.createPaddedCopy({sample});
    BatchResult result = evaluateBatch(padded, stepCount - 1);
    BatchResult padding = evaluateBatch(padded, stepCount);
    double fraction = getPartialBatchFraction();
    auto removePadding = [&](float paddedValue, float paddingOnly) {
      return static_cast<float>((paddedValue - (1 - fraction) * paddingOnly) /
                                fraction);
    };
    roundingScale =
        std::max<double>({roundingScale, std::abs(result.metrics.loss),
                          std::abs(padding.metrics.loss)});
    result.metrics.loss =
        removePadding(result.metrics.loss, padding.metrics.loss);
    for (size_t i = 0; i < result.outputs.size(); ++i) {
      const Tensor &tensor = program.tensors[outputs[i]];
      if (isBatched(tensor) || tensor.type != ElementType::F32)
        continue;
      std::byte *values = result.outputs[i].data();
      for (int64_t j = 0; j < getElementCount(tensor.shape); ++j)
        storeElement(
            values, j,
            removePadding(loadElement<float>(values, j),
                          loadElement<float>(padding.outputs[i].data(), j)));
    }
    return result;
  }

  /// Returns whether `first` and `second`, two results of
  /// `evaluateWithPadding`, agree on the real samples.
  bool areConsistent(const BatchResult &first, const BatchResult &second,
                     bool comparesLoss) const {
    auto areClose = [&](double a, double b, double scale) {
      return !(std::abs(a - b) * getPartialBatchFraction() >
               (program.reducedPrecision ? 1e-3 : 1e-5) *
                   std::max({scale, std::abs(a), std::abs(b)}));
    };
    bool areEqual =
        !comparesLoss ||
        areClose(first.metrics.loss, second.metrics.loss, roundingScale);
    for (size_t i = 0; i < first.outputs.size(); ++i) {
      const Tensor &tensor = program.tensors[outputs[i]];
      int64_t count = getElementCount(tensor.shape);
      if (isBatched(tensor))
        count = count / dataset.getBatchSize() * partialBatchSize;
      std::vector<float> a(count), b(count);
      for (auto [result, floats] : {std::pair(&first, &a), {&second, &b}})
        convertElements(
            tensor.type, result->outputs[i].data(), ElementType::F32,
            std::as_writable_bytes(std::span(*floats)).data(), count);
      for (int64_t j = 0; j < count; ++j)
        areEqual = areEqual && areClose(a[j], b[j], 1);
    }
    return areEqual;
  }

  /// The batch size is static, so the last batch is padded. Throws an
  /// `InputError` if the result depends on which sample is the padding.
  BatchResult evaluatePartialBatch() {
    bool masksLoss = std::ranges::any_of(program.tensors, &Tensor::masksLoss);
    BatchResult result = evaluateWithPadding(0);
    BatchResult other = evaluateWithPadding(dataset.getSampleCount() - 1);
    if (masksLoss)
      result.metrics =
          evaluateBatch(dataset.createPaddedCopy({0, /*ignoresLabels=*/true}),
                        stepCount - 1)
              .metrics;
    runOnAllRanks(transport, "evaluating the last batch", [&] {
      if (!areConsistent(result, other, /*comparesLoss=*/!masksLoss))
        throwInputError(kNoLocation,
                        "the last batch has {} of {} samples, and the model "
                        "mixes the samples of a batch, so padding would change "
                        "its result; pass --steps {} to skip that batch, or "
                        "use a batch size that divides {}",
                        partialBatchSize, dataset.getBatchSize(), stepCount - 1,
                        dataset.getSampleCount());
    });
    return result;
  }

  RankSession &session;
  const Program &program;
  Transport &transport;
  const Dataset &dataset;
  const EvaluateOptions &options;
  int64_t stepCount;
  /// The sample count of the last batch if it is partial; otherwise 0.
  int64_t partialBatchSize = 0;
  /// The largest loss magnitude in `evaluateWithPadding`, which bounds its
  /// rounding error.
  double roundingScale = 0;
  /// The indices of the tensors that are written to `file`.
  std::vector<int32_t> outputs;
  std::optional<SafetensorsWriter> file;
};

} // namespace

double evaluate(const Program &program, const EvaluateOptions &options) {
  if (!program.isEvaluation)
    throwInputError(kNoLocation, "the program was compiled to train; pass the "
                                 "model, or compile it with --evaluate");
  Dataset dataset(program, options.data);
  InitialStateLoader loader(
      program, {.path = options.load, .keepsUnusedWeights = false});
  checkOutputPath(options.output, dataset, loader);
  ProcessShared<double> meanLoss;
  runOnRanks(program, options.timeout, [&](const Rank &rank) {
    RankSession session(
        program, rank, loader,
        {options.executor,
         &dataset,
         {options.steps, options.fullEpoch, options.output.empty()}});
    double loss = EvaluationLoop(session, dataset, options).runEvaluation();
    if (rank.returnsResult)
      *meanLoss = loss;
  });
  return *meanLoss;
}

} // namespace meshwright::runtime
