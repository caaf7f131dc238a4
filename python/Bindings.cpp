// Python bindings for the runtime's `Session`. Tensors are passed through
// DLPack, without a copy.

#include "runtime/GpuPreloader.h"
#include "runtime/PackingSelector.h"
#include "runtime/Session.h"
#include "runtime/io/WeightNames.h"
#include "support/Format.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>

namespace nb = nanobind;
using namespace meshwright;
using namespace meshwright::program;
using meshwright::runtime::PackingSelector;
using meshwright::runtime::Session;

namespace {

using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;
using ArrayMap = std::map<std::string, Array>;
using SizeTuple = std::tuple<int64_t, int64_t, int64_t, bool>;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

struct PythonType {
  nb::dlpack::dtype_code dlpackCode;
  const char *torchName;
};

/// Returns a null `torchName` if `type` is not a tensor's type.
PythonType getPythonType(ElementType type) {
  using Code = nb::dlpack::dtype_code;
  switch (type) {
  case ElementType::F32:
    return {Code::Float, "float32"};
  case ElementType::BF16:
    return {Code::Bfloat, "bfloat16"};
  case ElementType::F16:
    return {Code::Float, "float16"};
  case ElementType::I64:
    return {Code::Int, "int64"};
  case ElementType::I32:
    return {Code::Int, "int32"};
  case ElementType::Bool:
    return {Code::Bool, "bool"};
  case ElementType::F8E4M3:
  case ElementType::F8E5M2:
    break;
  }
  return {};
}

std::optional<ElementType> findElementType(nb::dlpack::dtype dtype) {
  for (uint8_t index = 0;; ++index) {
    auto type = static_cast<ElementType>(index);
    PythonType candidate = getPythonType(type);
    if (!candidate.torchName)
      return std::nullopt;
    if (dtype.code == std::to_underlying(candidate.dlpackCode) &&
        dtype.bits == 8 * getElementByteWidth(type))
      return type;
  }
}

runtime::TensorViews getTensorViews(const ArrayMap &arrays) {
  runtime::TensorViews views;
  for (const auto &[name, array] : arrays) {
    std::optional<ElementType> type = findElementType(array.dtype());
    if (!type)
      throwInputError(
          kNoLocation,
          "\"{}\" must be float32, bfloat16, float16, int64, int32 or bool",
          name);
    views[name] = {*type,
                   {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                   array.data()};
  }
  return views;
}

/// Calls `Method`, which takes `TensorViews`, with `arrays`.
template <auto Method>
auto callWithArrays(Session &session, const ArrayMap &arrays) {
  return (session.*Method)(getTensorViews(arrays));
}

/// Calls `allGather` with the contents of `message`, without holding the GIL.
std::vector<nb::bytes> allGatherBytes(const nb::bytes &message,
                                      auto &&allGather) {
  std::string_view contents(message.c_str(), message.size());
  std::vector<std::string> messages;
  {
    nb::gil_scoped_release releasedGil;
    messages = allGather(contents);
  }
  std::vector<nb::bytes> result;
  result.reserve(messages.size());
  for (const std::string &received : messages)
    result.emplace_back(received.data(), received.size());
  return result;
}

void translateError(const std::exception_ptr &exception, void *) {
  auto setPythonError = [](const char *type, const std::exception &error) {
    nb::object errors = nb::module_::import_("meshwright.errors");
    PyErr_SetString(errors.attr(type).ptr(), error.what());
  };
  try {
    std::rethrow_exception(exception);
  } catch (const InputError &error) {
    setPythonError("InputError", error);
  } catch (const NonFiniteError &error) {
    setPythonError("NonFiniteError", error);
  } catch (const SaveError &error) {
    setPythonError("SaveError", error);
  } catch (const RunError &error) {
    setPythonError("RunError", error);
  }
}

} // namespace

// NOLINTNEXTLINE: the findings are in the macro's expansion.
NB_MODULE(_runtime, module) {
  module.def("group_expert_weights", &meshwright::runtime::groupExpertWeights);
  // A trainer in a global variable outlives the interpreter's final garbage
  // collection, and is not a leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translateError);

  nb::enum_<Role>(module, "Role")
      .value("INPUT", Role::Input)
      .value("WEIGHT", Role::Weight)
      .value("OPTIMIZER_STATE", Role::OptimizerState)
      .value("COUNTER", Role::Counter)
      .value("GRADIENT", Role::Gradient)
      .value("OUTPUT", Role::Output);

  nb::class_<Tensor>(module, "Tensor")
      .def_ro("name", &Tensor::name)
      .def_ro("shape", &Tensor::shape)
      .def_ro("update_offset", &Tensor::updateOffset)
      .def_prop_ro("dtype", [](const Tensor &tensor) {
        return getPythonType(tensor.type).torchName;
      });

  nb::class_<Report>(module, "Report")
      .def_ro("loss", &Report::loss)
      .def_ro("grad_norm", &Report::gradientNorm)
      .def_ro("skipped", &Report::skipped);

  nb::class_<runtime::GpuPreloader>(module, "GpuPreloader").def(nb::init<>());

  nb::class_<PackingSelector>(module, "PackingSelector")
      .def("__init__",
           [](PackingSelector *selector, const nb::bytes &description) {
             new (selector)
                 PackingSelector({description.c_str(), description.size()});
           })
      .def("select_size",
           [](PackingSelector &selector, const ArrayMap &batch) {
             return selector.selectSize(getTensorViews(batch))
                 .transform([](PackingSize size) {
                   return SizeTuple(size.rowCount, size.rowLength,
                                    size.labelCount, size.isDense);
                 });
           })
      .def("commit_selection", &PackingSelector::commitSelection)
      .def("mark_used", [](PackingSelector &selector, const SizeTuple &size) {
        selector.markUsed(std::make_from_tuple<PackingSize>(size));
      });

  nb::class_<Session>(module, "Session")
      .def("__init__",
           [](Session *session, const std::filesystem::path &program,
              const std::string &load, double timeout, const ArrayMap &weights,
              const std::map<std::string, std::string> &savedNames) {
             nb::gil_scoped_release releasedGil;
             new (session) Session(
                 program, {load, timeout, getTensorViews(weights), savedNames});
           })
      .def_prop_ro("rank", &Session::rank)
      .def_prop_ro("steps", &Session::steps)
      .def("step", callWithArrays<&Session::step>, ReleaseGil())
      .def("report", &Session::report, ReleaseGil())
      .def("get_outputs", &Session::getOutputs, ReleaseGil())
      .def(
          "accumulate_gradients",
          [](Session &session, const ArrayMap &batch, float weight) {
            return session.accumulateGradients(getTensorViews(batch), weight);
          },
          ReleaseGil())
      .def("apply_gradients", callWithArrays<&Session::applyGradients>,
           ReleaseGil())
      .def("wait_for_save", &Session::waitForSave, ReleaseGil())
      .def_static("get_update_offsets", &Session::getUpdateOffsets)
      .def("compute_gradients", callWithArrays<&Session::computeGradients>,
           ReleaseGil())
      .def(
          "load_evaluator",
          [](Session &session, const std::filesystem::path &program,
             const ArrayMap &weights) {
            session.loadEvaluator(program, getTensorViews(weights));
          },
          ReleaseGil())
      .def(
          "select_program",
          [](Session &session, const std::filesystem::path &program,
             const ArrayMap &constants) {
            session.selectProgram(program, getTensorViews(constants));
          },
          ReleaseGil())
      .def(
          "write_optimizer_state",
          [](Session &session, const ArrayMap &state, int64_t updateCount) {
            session.writeOptimizerState(getTensorViews(state), updateCount);
          },
          ReleaseGil())
      .def("all_gather",
           [](Session &session, const nb::bytes &message) {
             return allGatherBytes(message, [&](std::string_view contents) {
               return session.allGather(contents);
             });
           })
      .def_static(
          "all_gather_before_start",
          [](const nb::bytes &message, double timeout) {
            return allGatherBytes(message, [&](std::string_view contents) {
              return Session::allGatherBeforeStart(contents, timeout);
            });
          })
      .def("reject", &Session::reject, ReleaseGil())
      .def_static("get_weight_names", &Session::getWeightNames)
      .def("evaluate", callWithArrays<&Session::evaluate>, ReleaseGil())
      .def("tensors", &Session::tensors)
      .def(
          "read",
          [](Session &session, Role role, const std::string &name,
             const Array &destination) {
            session.read(role, name,
                         {static_cast<std::byte *>(destination.data()),
                          destination.nbytes()});
          },
          ReleaseGil())
      .def("write_weights", callWithArrays<&Session::writeWeights>,
           ReleaseGil())
      .def("save", &Session::save, ReleaseGil());
}
