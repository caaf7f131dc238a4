#include "tools/meshwright/ModelArguments.h"

#include "program/Encoding.h"
#include "program/Validate.h"
#include "runtime/io/FileSignatures.h"
#include "runtime/io/UpdateOffsets.h"
#include "support/Format.h"

using meshwright::program::Device;

namespace meshwright::tool {

Source readSource(const Path &path) {
  constexpr size_t kMaxBytes = size_t{1} << 30;
  MappedFile file(path);
  if (program::isEncodedProgram(file.getCharacters()))
    throwInputError(path.native(), "the file is a compiled program; expected a "
                                   "source file (MLIR or JSON)");
  if (file.getCharacters().size() > kMaxBytes)
    throwInputError(
        path.native(),
        "the file has {} bytes; expected a source file of at most 1 GiB",
        file.getCharacters().size());
  return {path, std::string(runtime::getTextContent(file))};
}

Device parseDevice(const std::string &name) {
  if (name != "cpu" && name != "cuda")
    throwInputError(kNoLocation, "--device is \"{}\"; expected cpu or cuda",
                    name);
  return name == "cpu" ? Device::Cpu : Device::Cuda;
}

program::Program compileAndValidate(const CompileRequest &request) {
  program::Program program = compile(request);
  program::validateProgram(program, request.model.name);
  return program;
}

ModelArguments::ModelArguments(Command &command, const std::string &modelHelp,
                               const std::string &defaultDevice) {
  command.addInputPath("MODEL", "FILE", modelPath, modelHelp)->required();
  command.addInputPath(
      "--strategy", "S.json", strategyPath,
      "The strategy: optimizer, precision, meshes and placements");
  command.parser
      .add_option("--device", deviceName,
                  std::format("The target device (default: {})", defaultDevice))
      ->type_name("cpu|cuda");
}

std::optional<Device> ModelArguments::getDevice() const {
  return deviceName.empty() ? std::nullopt
                            : std::optional(parseDevice(deviceName));
}

CompileRequest ModelArguments::readRequest() const {
  CompileRequest request{.model = readSource(modelPath),
                         .device = getDevice().value_or(Device::Cpu)};
  if (!strategyPath.empty())
    request.strategy = readSource(strategyPath);
  return request;
}

program::Program ModelArguments::loadProgram(bool forEvaluation,
                                             const Path &checkpoint) const {
  MappedFile file(modelPath);
  if (!program::isEncodedProgram(file.getCharacters())) {
    CompileRequest request = readRequest();
    request.evaluate = forEvaluation;
    request.updateOffsets = runtime::readUpdateOffsets(checkpoint);
    return compileAndValidate(request);
  }
  program::Program program =
      program::decodeProgram(file.getCharacters(), modelPath.native());
  if (!strategyPath.empty())
    throwInputError(
        modelPath.native(),
        "a compiled program already contains its strategy; remove --strategy");
  if (getDevice().value_or(program.device) != program.device)
    throwInputError(
        modelPath.native(),
        "the program was not compiled for {0}; recompile it with --device {0}",
        deviceName);
  return program;
}

std::optional<runtime::PackedCompiler>
ModelArguments::createPackedCompiler(const Path &checkpoint) const {
  if (program::isEncodedProgram(MappedFile(modelPath).getCharacters()))
    return std::nullopt;
  CompileRequest request = readRequest();
  request.updateOffsets = runtime::readUpdateOffsets(checkpoint);
  try {
    return runtime::PackedCompiler{
        program::encodeTokenPacking(describeTokenPacking(request)),
        [request](const program::PackingSize &size) {
          CompileRequest packedRequest = request;
          packedRequest.packingSize = size;
          return compileAndValidate(packedRequest);
        }};
  } catch (const InputError &) {
    return std::nullopt;
  }
}

} // namespace meshwright::tool
