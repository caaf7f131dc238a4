"""Checks the documentation: its commands and code run, its IR listings are current, and its links resolve.

The `sh` blocks of a page run in order, in a temporary directory that contains the examples and the tools.
MESHWRIGHT_BIN names the directory of the tools, by default build/bin.
MESHWRIGHT_UPDATE_DOCS=1 regenerates the IR listings instead of comparing them.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("MESHWRIGHT_BIN", ROOT / "build/bin")).resolve()
README = ROOT / "README.md"
DOCS_PAGES = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *DOCS_PAGES]
CODE_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
#: An MLIR block after `<!-- after PASS: REGEX -->`. It shows the lines of the IR after PASS that match REGEX.
IR_LISTING = re.compile(r"(?ms)^(?P<header><!-- after (?P<pass_name>\S+): (?P<regex>[^\n]*) -->\n```mlir\n).*?^```$")
MAX_LISTING_WIDTH = 128
#: Commands that build, install, test or benchmark the project. Only their targets and paths are checked.
PROJECT_COMMAND = re.compile(
    r"(make|cmake|ctest|pip|tools/\S+|\.ci/run|\S*python3? (-m pip|-m pytest|(tools|benchmarks)/\S+))( |$)"
)
GPU_COMMAND = re.compile(r"meshwright ((run|verify|evaluate) .*|measure\b.*)--device cuda")
#: A path in inline code, relative to the repository root.
SOURCE_PATH = re.compile(r"\b(?<![/.])(?:benchmarks|dialects|examples|passes|planner|python|test|tools)/[\w./-]*")
ENVIRONMENT = {
    "PATH": os.pathsep.join([str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]]),
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
}


def read_code_blocks(page, language):
    return [code for block_language, code in CODE_BLOCK.findall(page.read_text()) if block_language == language]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def read_models(page):
    return [code for code in read_code_blocks(page, "mlir") if "func.func @model" in code and "..." not in code]


def parametrize_pages(predicate=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(predicate, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))


def check_targets_and_paths(command):
    words = shlex.split(command, comments=True)
    if words[0] == "make":
        subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    if "--preset" in words:
        presets = json.loads((ROOT / "CMakePresets.json").read_text())["configurePresets"]
        assert words[words.index("--preset") + 1] in [preset["name"] for preset in presets]
    for word in words:
        assert not SOURCE_PATH.match(word) or (ROOT / word).exists(), command


# The commands of fine-tuning.md depend on its Python blocks, and those of chat-fine-tuning.md download a model.
# test/python covers both pages.
@parametrize_pages(lambda page: read_code_blocks(page, "sh") and not page.name.endswith("fine-tuning.md"))
def test_shell_commands_succeed(page, tmp_path):
    script_lines = []
    for command in "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        if PROJECT_COMMAND.match(command) or (GPU_COMMAND.search(command) and not shutil.which("nvidia-smi")):
            check_targets_and_paths(command)
        else:
            script_lines.append(command)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "build").mkdir()
    (tmp_path / "build/bin").symlink_to(BIN)
    shell = ["bash", "-ex", "-o", "pipefail", "-c", "\n".join(script_lines)]
    subprocess.run(shell, cwd=tmp_path, env=os.environ | ENVIRONMENT, stdin=subprocess.DEVNULL, check=True, timeout=600)


@parametrize_pages()
def test_commands_appear_only_in_sh_blocks(page):
    for language, code in CODE_BLOCK.findall(page.read_text()):
        assert language == "sh" or not re.search(r"(?m)^(\$ )?(meshwright(-opt)?|make) ", code), code


@parametrize_pages(read_models)
def test_complete_models_verify(page, tmp_path):
    for model in read_models(page):
        (tmp_path / "model.mlir").write_text(model)
        subprocess.run([BIN / "meshwright", "verify", tmp_path / "model.mlir"], check=True)


def test_parallelism_guide_strategies_verify_on_four_ranks(tmp_path):
    strategies = read_code_blocks(ROOT / "docs/guide/parallelism.md", "json")
    assert strategies
    for strategy in strategies:
        (tmp_path / "strategy.json").write_text(strategy)
        command = [BIN / "meshwright", "verify", ROOT / "examples/gpt2/tiny.mlir", "--strategy", "strategy.json"]
        assert "on 4 " in subprocess.check_output(command, cwd=tmp_path, text=True)


def save_tiny_gpt2(directory):
    """Saves a randomly initialized GPT-2 and a byte-level tokenizer, so that tests need no download."""
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    torch.manual_seed(0)
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)


def test_readme_example_reduces_loss(tmp_path):
    package_directory = BIN.parent / "python"
    if not (package_directory / "meshwright").exists():
        pytest.skip(f"the Python package is not built in {package_directory}")
    shutil.copy(README, tmp_path)
    if not os.environ.get("MESHWRIGHT_PRETRAINED"):
        save_tiny_gpt2(tmp_path / "distilbert/distilgpt2")
    (code,) = read_code_blocks(README, "python")
    environment = os.environ | {"PYTHONPATH": str(package_directory)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    losses = [float(line) for line in output.splitlines()]
    assert losses[-1] < losses[0] - 0.05


def generate_listing(directory, pass_name, regex):
    """Returns the lines that match `regex` in the IR of `directory`/model.mlir after the pass `pass_name`."""
    flags = ["--lower=strategy=strategy.json", f"--mlir-print-ir-after={pass_name}"]
    command = [BIN / "meshwright-opt", "model.mlir", *flags]
    ir = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stderr
    matches = [line for line in ir.splitlines() if re.search(regex, line)]
    assert matches, f"no line matches {regex!r} after --{pass_name}:\n{ir}"
    return "".join(textwrap.shorten(line, MAX_LISTING_WIDTH, placeholder=" ...") + "\n" for line in matches)


def test_architecture_listings_match_compiler_output(tmp_path):
    page = ROOT / "docs/design/architecture.md"
    (model,), (strategy,) = read_models(page), read_code_blocks(page, "json")
    (tmp_path / "model.mlir").write_text(model)
    (tmp_path / "strategy.json").write_text(strategy)
    expected, listing_count = IR_LISTING.subn(
        lambda match: match["header"] + generate_listing(tmp_path, match["pass_name"], match["regex"]) + "```",
        page.read_text(),
    )
    assert listing_count == len(read_code_blocks(page, "mlir")) - 1, "a listing has no `<!-- after ... -->` comment"
    if os.environ.get("MESHWRIGHT_UPDATE_DOCS"):
        page.write_text(expected)
    assert page.read_text() == expected, "regenerate the listings with MESHWRIGHT_UPDATE_DOCS=1, and check the prose"


def read_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages()
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", read_prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append(link)
    assert not broken_links


def test_source_paths_in_inline_code_exist():
    inline_code = " ".join(code for page in DOCS_PAGES for code in re.findall(r"`([^`]*)`", read_prose(page)))
    assert not [path for path in SOURCE_PATH.findall(inline_code) if not (ROOT / path).exists()]


def test_readme_links_every_page():
    readme = README.read_text()
    assert not [page for page in DOCS_PAGES if f"({page.relative_to(ROOT)})" not in readme]


def test_generated_reference_is_current():
    subprocess.run([sys.executable, ROOT / "tools/reference.py", "--check"], check=True)
