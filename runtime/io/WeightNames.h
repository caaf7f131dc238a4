// Matches the weight names in a file to those of a model, when wrappers or
// model heads add prefixes.

#ifndef MESHWRIGHT_RUNTIME_IO_WEIGHTNAMES_H
#define MESHWRIGHT_RUNTIME_IO_WEIGHTNAMES_H

#include <map>
#include <set>
#include <string>
#include <vector>

namespace meshwright::runtime {

/// Returns the name that each of `fileNames` has in a model with `modelNames`.
/// The result has no duplicates.
///
/// Names match without DistributedDataParallel's "module." and torch.compile's
/// "_orig_mod.". One leading component, such as Hugging Face's base model
/// prefix "transformer.", is added or removed if that matches most weights.
std::map<std::string, std::string>
matchWeightNames(const std::set<std::string> &fileNames,
                 const std::set<std::string> &modelNames);

/// Returns the arrays of `fileNames` that make up each weight, in order. That
/// is one array of the same name, except that transformers saves a matrix for
/// each expert of a model whose `modelNames` stack them:
///
///   experts.gate_up_proj = experts.0.gate_proj.weight,
///   experts.0.up_proj.weight, experts.1.gate_proj.weight, ...
std::map<std::string, std::vector<std::string>>
groupExpertWeights(const std::set<std::string> &fileNames,
                   const std::set<std::string> &modelNames);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_WEIGHTNAMES_H
