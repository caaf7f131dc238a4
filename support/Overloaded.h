// Combines lambdas into one overload set, for `std::visit`.

#ifndef MESHWRIGHT_SUPPORT_OVERLOADED_H
#define MESHWRIGHT_SUPPORT_OVERLOADED_H

namespace meshwright {

template <typename... Functions>
struct Overloaded : Functions... {
  using Functions::operator()...;
};

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_OVERLOADED_H
