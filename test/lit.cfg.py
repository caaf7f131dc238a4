"""Configures the lit tests. Run them with `lit test -Dbin=build/bin -Dout=build/test/lit`."""

import os

import lit.formats

config.name = "Meshwright"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs", "e2e", "fuzz", "robustness", "runtime", "unit"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.abspath(lit_config.params["out"])

directories = [lit_config.params["bin"], lit_config.params.get("llvm", "/usr/lib/llvm-22/bin")]
config.environment["PATH"] = os.pathsep.join([*map(os.path.abspath, directories), os.environ["PATH"]])
config.environment["MESHWRIGHT_VERIFY_IR"] = "1"
config.substitutions += [
    ("%examples", os.path.join(os.path.dirname(config.test_source_root), "examples")),
    ("%layers", os.path.join(config.test_source_root, "passes/Inputs/layers.mlir")),
    # The passes between --annotate and the fusion phase.
    (
        "%through-exec",
        "--complete --differentiate --gradient-sync --reshard --schedule --bucket --partition --lower-to-exec"
        " --zero --scale-loss --clip-gradients --lower-update",
    ),
]
