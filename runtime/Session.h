// Runs a compiled program one step at a time, from the caller's own loop.

#ifndef MESHWRIGHT_RUNTIME_SESSION_H
#define MESHWRIGHT_RUNTIME_SESSION_H

#include "program/Program.h"
#include "runtime/ScalarOutputs.h"
#include "support/Error.h"

#include <filesystem>
#include <map>
#include <memory>
#include <span>

namespace meshwright::runtime {

/// An unsharded tensor in the caller's host memory, dense and row-major. A
/// session does not retain `data` after a call returns.
struct TensorView {
  program::ElementType type = program::ElementType::F32;
  std::vector<int64_t> shape;
  const void *data = nullptr;
};

/// Tensors by name.
using TensorViews = std::map<std::string, TensorView>;

struct SessionOptions {
  /// A checkpoint or weight file, as for `--load`. Empty to load nothing.
  std::filesystem::path load;
  /// The maximum time that a rank waits for a peer or for its GPU.
  double timeoutSeconds = 300;
  /// Initial values for the weights that `load` does not contain. Weights that
  /// the program does not have are retained and saved unchanged.
  TensorViews weights;
  /// The name in `load` of each weight that it stores under another name, if
  /// `load` is not a checkpoint.
  std::map<std::string, std::string> savedNames;
};

/// Without a launcher, a session runs all ranks: any number on the CPU, or one
/// on a GPU. Under a launcher it runs one rank, and all processes must make the
/// same calls with the same unsharded tensors; only `report` and the accessors
/// are local.
///
/// Weights are broadcast from rank 0. Any other argument that differs between
/// processes is an error.
///
/// Use a session only on the thread that created it. An invalid argument throws
/// `InputError` and changes no state. After a `NonFiniteError` or a
/// `SaveError`, the session continues from its last successful step. Any other
/// `RunError` is fatal to the session. On a GPU, the error of a step is thrown
/// by `report` or by a later call.
class Session {
public:
  /// `program` is the output of `meshwright compile`.
  explicit Session(const std::filesystem::path &program,
                   const SessionOptions &options = {});
  ~Session();

  /// Returns the program that the session was created with.
  const program::Program &program() const;
  /// Returns this process's rank, or 0 if it runs all ranks.
  int rank() const;
  /// Returns the number of steps run, including those of the loaded checkpoint.
  int64_t steps() const;

  /// Runs a training step on `batch`, and returns `steps()`. Asynchronous on a
  /// GPU. For a program compiled with `--pack`, `batch` is the padded batch.
  int64_t step(const TensorViews &batch);
  /// Makes later steps run `program`: the same model and strategy, compiled for
  /// other input shapes. `constants` has the value of each weight that the
  /// strategy lists under "constants". Waits for the enqueued steps.
  ///
  /// The programs share the weights, the optimizer state and the scratch
  /// memory. The 16 most recently used ones stay loaded.
  void selectProgram(const std::filesystem::path &program,
                     const TensorViews &constants = {});
  /// Waits for `step`, counted from 1, and returns its metrics. This session
  /// must have run that step.
  program::Report report(int64_t step);
  /// Like `report`, for the named scalar results of the model.
  ScalarOutputs getOutputs(int64_t step);

  /// Adds the gradient of `weight` times the loss on `batch` to the accumulated
  /// gradients, and returns that loss. The selected program must have been
  /// compiled with `--accumulate`. If a computed index is out of range, the
  /// accumulated gradients are discarded.
  float accumulateGradients(const TensorViews &batch, float weight = 1);
  /// Runs a step that applies and clears the accumulated gradients, and returns
  /// `steps()`. Its loss and outputs are the weighted sums. `inputs` has the
  /// hyperparameter input, if the program has one.
  int64_t applyGradients(const TensorViews &inputs = {});

  /// Runs the forward and backward passes without an update. `read` then
  /// returns the gradients.
  void computeGradients(const TensorViews &batch);

  /// Loads `program`, the same model and strategy compiled with `--evaluate`.
  /// `weights` are constants of the evaluator, which take precedence over the
  /// session's weights. Call it again to evaluate other input shapes.
  ///
  /// An evaluator that was compiled with `--share-weights` and the session's
  /// first program reads the weights in place, and shares the scratch memory.
  /// Its outputs are then valid only until the next call that uses the training
  /// program.
  void loadEvaluator(const std::filesystem::path &program,
                     const TensorViews &weights = {});
  /// Returns the loss on `batch` with the current weights. `read` then returns
  /// the outputs.
  float evaluate(const TensorViews &batch);

  /// Lists the inputs, the weights, the optimizer state, the counters, the
  /// gradients or the evaluator's outputs, according to `role`.
  std::vector<program::Tensor> tensors(program::Role role) const;
  /// Copies the unsharded tensor `name`, one of `tensors(role)`, to
  /// `globalData` in every process.
  void read(program::Role role, const std::string &name,
            std::span<std::byte> globalData);
  /// Replaces the named weights, and keeps the optimizer's state. Values are
  /// converted between f32 and a half-precision type.
  void writeWeights(const TensorViews &weights);

  /// Replaces all of `tensors(Role::OptimizerState)`, and the number of updates
  /// that the optimizer has applied.
  void writeOptimizerState(const TensorViews &optimizerState,
                           int64_t updateCount);

  /// Saves a checkpoint. Unless `overwrite`, replaces only a checkpoint that
  /// this session has fully loaded or has saved. If a step has failed, saves
  /// the preceding step and then throws the failed step's error.
  ///
  /// Unless `wait`, returns once the state is copied to host memory. A later
  /// call commits the checkpoint, or throws its `SaveError`.
  void save(const std::filesystem::path &checkpoint, bool overwrite = false,
            bool wait = true);
  /// Waits until the last save is committed. The destructor calls it too.
  void waitForSave();

  /// Returns the `message` of every process, in rank order.
  std::vector<std::string> allGather(std::string_view message);
  /// Like `allGather`, for processes that have no session yet.
  static std::vector<std::string> allGatherBeforeStart(std::string_view message,
                                                       double timeoutSeconds);

  /// Call this instead of a collective method whose arguments this process
  /// found invalid. Throws an `InputError` with `message` in every process.
  void reject(const std::string &message);

  /// Returns the strategy's `optimizer.update_offsets` for a program that
  /// resumes from `load`.
  static std::map<std::string, int64_t>
  getUpdateOffsets(const std::filesystem::path &load);

  /// Returns the weight names in `program`, an output of `meshwright compile`.
  static std::vector<std::string>
  getWeightNames(const std::filesystem::path &program);

private:
  struct State;
  State &getState() const;

  std::unique_ptr<State> state;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_H
