// Tests matching the weight names in a file to those of a model.

#include "runtime/io/WeightNames.h"

#include <catch2/catch.hpp>

using meshwright::runtime::matchWeightNames;
using Names = std::map<std::string, std::string>;

TEST_CASE("weight names match without the prefixes of wrappers") {
  CHECK(matchWeightNames({"module._orig_mod.a", "module.h._orig_mod.b"},
                         {"a", "h.b"}) ==
        Names{{"module._orig_mod.a", "a"}, {"module.h._orig_mod.b", "h.b"}});
  CHECK(matchWeightNames({"a"}, {"module.a"}) == Names{{"a", "module.a"}});
}

TEST_CASE("a base model prefix is added or removed, also for unused weights") {
  CHECK(matchWeightNames({"a", "b", "pooler"}, {"bert.a", "bert.b", "head"}) ==
        Names{{"a", "bert.a"}, {"b", "bert.b"}, {"pooler", "bert.pooler"}});
  CHECK(matchWeightNames({"bert.a", "bert.b", "head"}, {"a", "b"}) ==
        Names{{"bert.a", "a"}, {"bert.b", "b"}, {"head", "head"}});
}

TEST_CASE("an ambiguous or minority prefix renames no weight") {
  CHECK(matchWeightNames({"student.a", "teacher.a"}, {"a"}) ==
        Names{{"student.a", "student.a"}, {"teacher.a", "teacher.a"}});
  CHECK(matchWeightNames({"a", "b", "teacher.c"}, {"a", "b", "c"})
            .at("teacher.c") == "teacher.c");
}
