// Usage: train PROGRAM WEIGHTS. Runs three training steps on one batch through
// the installed C++ API, and prints each loss.

#include "runtime/Session.h"

#include <iostream>

using meshwright::program::ElementType;
using meshwright::runtime::Session;

int main(int argc, char **argv) {
  if (argc != 3)
    return 2;
  std::vector<int64_t> ids{3, 1, 4, 1};
  std::vector<float> target(40, 0.5F);
  try {
    Session session(argv[1], {.load = argv[2]});
    while (session.steps() < 3) {
      int64_t step = session.step(
          {{"ids", {ElementType::I64, {4}, ids.data()}},
           {"target", {ElementType::F32, {4, 10}, target.data()}}});
      std::cout << session.report(step).loss << "\n";
    }
  } catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
