// Reads the batch of each step from data files. Batches do not depend on the
// parallelization plan.

#ifndef MESHWRIGHT_RUNTIME_IO_DATASET_H
#define MESHWRIGHT_RUNTIME_IO_DATASET_H

#include "runtime/core/Shard.h"
#include "runtime/io/Arrays.h"

namespace meshwright::runtime {

struct DataOptions {
  /// Each source is a safetensors or .npz file, "input=file.npy", a .bin
  /// token file, or a .jsonl file of samples. If there are none, every step
  /// uses the same seeded random batch.
  std::vector<std::string> sources;
  bool shuffle = false;
};

/// An immutable dataset, which ranks may share. Copies share the mapped files.
///
/// A sample is the smallest unit into which all inputs divide evenly: with
/// inputs of shape [8, 16] and [128], it is one row of the first input and 16
/// elements of the second.
class Dataset {
public:
  /// Throws an `InputError` unless the files match the program's inputs.
  Dataset(const program::Program &program, const DataOptions &options = {});

  /// Writes `region` of input `tensor` in the batch of `step` densely to
  /// `destination`. Throws an `InputError` if an index is out of range, if the
  /// file was truncated, or if it was modified more than a millisecond ago.
  void readRegion(int32_t tensor, const ShardRegion &region, int64_t step,
                  std::byte *destination) const;

  /// Returns an ID that is equal only for equal batches, even across datasets.
  std::pair<uint64_t, int64_t> getBatchId(int64_t step) const;
  /// Returns a checksum of the data that does not depend on the file paths.
  uint64_t computeFingerprint() const;
  std::vector<Path> listFiles() const;

  int64_t getSampleCount() const { return sampleCount; }
  int64_t getBatchSize() const { return batchSize; }
  /// Returns the number of steps needed to read every sample once.
  int64_t getStepsPerEpoch() const {
    return (sampleCount + batchSize - 1) / batchSize;
  }

  /// Returns how many elements of the first batched input the steps before
  /// `step` have consumed, which is independent of the batch shape. Returns
  /// nullopt if every step uses the same batch.
  std::optional<int64_t> getPosition(int64_t step) const;
  /// Returns a copy in which `step` starts at the first sample at or after
  /// `position`, a result of `getPosition`.
  Dataset createResumedCopy(int64_t step, int64_t position) const;

  struct Padding {
    /// The index of the sample that replaces those past the end of the data.
    int64_t sample;
    /// Whether padding samples have `ignored` labels in the input with
    /// `masksLoss`.
    bool ignoresLabels = false;
  };
  /// Returns a copy that yields padding after one epoch instead of wrapping
  /// around.
  Dataset createPaddedCopy(Padding padding) const;

private:
  /// The data of one input, with the samples stored consecutively.
  struct Source {
    Array array;
    /// The size of dimension 0.
    int64_t rowCount = 0;
    /// Whether every step uses the same batch.
    bool isConstant = false;
    /// If set, rows are shorter than the input's, as in `RaggedArray`.
    std::shared_ptr<const std::vector<int64_t>> rowOffsets;
  };

  void openSource(const std::string &source);
  void addArray(int32_t tensor, Array array);
  void addTokens(const Path &path);
  void addSamples(const Path &path);
  void addSource(int32_t tensor, Source source);
  void countSamples();
  /// Returns the number of samples consumed before `step`, over all epochs.
  __int128_t getSamplePosition(int64_t step) const;
  int64_t getSampleAt(__int128_t position) const;
  /// Like `copyElements`, without padding and without checking indices.
  void convertRun(int32_t tensor, int64_t first, int64_t count, int64_t sample,
                  std::byte *destination) const;
  void copyElements(int32_t tensor, int64_t first, int64_t count,
                    std::byte *destination) const;

  const program::Program *program;
  bool shuffle;
  uint64_t instanceId;
  std::vector<int32_t> inputs;
  std::map<int32_t, Source> sources;
  int64_t sampleCount = 1, batchSize = 1;
  /// The element count of one sample of the first batched input; 0 if no input
  /// is batched.
  int64_t leadingSampleSize = 0;
  /// Step `firstStep` starts at sample position `firstSample`.
  int64_t firstStep = 0, firstSample = 0;
  std::optional<Padding> padding;
};

struct InvalidIndex {
  int64_t position, value;
};

/// Returns the first of the `count` `elements` of `input` that is outside [0,
/// `input.limit`) and is not `input.ignored`.
std::optional<InvalidIndex> findInvalidIndex(const program::Tensor &input,
                                             const std::byte *elements,
                                             int64_t count);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_DATASET_H
