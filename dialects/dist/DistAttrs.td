// The input from which TableGen generates all attributes of the dist dialect.
// Other dialects include only Dist.td, so that they do not generate the
// strategy's enumerations a second time.

include "dialects/dist/Dist.td"
include "dialects/dist/StrategyAttrs.td"
