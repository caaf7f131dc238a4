#include "tools/meshwright/RunArguments.h"

#include "support/Format.h"

#include <iostream>

namespace meshwright::tool {

RunArguments::RunArguments(Command &command) {
  command.parser
      .add_option("--data", dataOptions.sources,
                  "A safetensors or .npz file, INPUT=FILE.npy, tokens in "
                  "FILE.bin, or samples in FILE.jsonl; may be repeated "
                  "(default: synthetic data)")
      ->type_name("FILE")
      ->allow_extra_args(false);
  command.parser.add_flag(
      "--shuffle", dataOptions.shuffle,
      "Shuffle the samples each epoch, using the strategy's seed");
  command.addInputPath("--load", "PATH", loadPath,
                       "A checkpoint, a safetensors file, or a Hugging Face or "
                       "export directory");
  command.addNumber("--timeout", "SECONDS", timeoutSeconds,
                    "The maximum time that a rank waits for another rank");
}

void RunArguments::applyTo(runtime::RunOptions &options) const {
  if (timeoutSeconds <= 0 || timeoutSeconds > 1e8)
    throwInputError(
        kNoLocation,
        "--timeout is {}; expected more than 0 and at most 1e8 seconds",
        timeoutSeconds);
  options.data = dataOptions;
  options.load = loadPath;
  options.timeout = Seconds(timeoutSeconds);
  if (dataOptions.sources.empty() && runtime::isLeadProcess())
    std::cerr << "note: --data is not set, so every step uses the same batch "
                 "of synthetic data\n";
}

} // namespace meshwright::tool
