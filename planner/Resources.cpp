// ccache:disable, because ccache does not track the files that #embed reads.

#include "planner/Resources.h"

namespace meshwright::planner {

const char kDefaultClusterJson[] = {
#embed "../examples/clusters/h100x8.json" suffix(, 0)
};

const char kPageTemplate[] = {
#embed "explain/Page.html" suffix(, 0)
};

} // namespace meshwright::planner
