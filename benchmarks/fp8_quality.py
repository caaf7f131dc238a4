"""Compares the held-out loss after training in FP8 with that after training in bf16 with two seeds.

By default it trains a tokenizer and a Llama of 110M parameters from scratch, on the Python, Markdown and
reStructuredText files under the DIRECTORY arguments. All linear layers compute in FP8, including narrow ones.
"""

import argparse
import json
import random
import statistics
from pathlib import Path
from typing import Any

import meshwright
import tokenizers
import torch
import transformers

LLAMA_110M = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}
VOCABULARY_SIZE = 16384
#: The precision and the seed of each run. The seed sets the initial weights and the order of the batches.
RUNS = [("bf16", 0), ("fp8", 0), ("bf16", 1)]
HELD_OUT_BATCH_COUNT = 32
MAX_DOCUMENT_LENGTH, MAX_CHARACTERS_PER_TOKEN = 50_000, 4.5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIRECTORY")
    parser.add_argument("--pretrained", metavar="NAME", help="fine-tune this Hugging Face model instead")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--learning-rate", type=float, default=6e-4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    return parser.parse_args()


def read_documents(directories: list[Path], character_count: float) -> list[str]:
    paths = sorted(path for x in directories for suffix in ("py", "md", "rst") for path in x.rglob(f"*.{suffix}"))
    random.Random(0).shuffle(paths)
    documents = []
    while paths and character_count > 0:
        documents.append(paths.pop().read_text(encoding="utf-8", errors="replace")[:MAX_DOCUMENT_LENGTH])
        character_count -= len(documents[-1])
    return documents


def create_batches(arguments: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the training samples and the held-out batches. At most one document contributes to both."""
    batch_token_count = arguments.batch_size * arguments.length
    token_count = (HELD_OUT_BATCH_COUNT + arguments.steps) * batch_token_count
    documents = read_documents(arguments.directories, MAX_CHARACTERS_PER_TOKEN * token_count)
    if arguments.pretrained:
        tokenizer = tokenizers.Tokenizer.from_pretrained(arguments.pretrained)
    else:
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(documents[::4], VOCABULARY_SIZE, show_progress=False)
    tokens = torch.cat([torch.tensor(x.ids, dtype=torch.int64) for x in tokenizer.encode_batch(documents)])
    if len(tokens) < token_count:
        raise SystemExit(f"the directories have {len(tokens)} tokens; expected at least {token_count}")
    batches = tokens[:token_count].view(-1, arguments.batch_size, arguments.length)
    return batches[HELD_OUT_BATCH_COUNT:].flatten(0, 1), batches[:HELD_OUT_BATCH_COUNT]


def create_model(pretrained_name: str | None) -> Any:
    if pretrained_name:
        return transformers.AutoModelForCausalLM.from_pretrained(pretrained_name, use_cache=False).train()
    config = transformers.LlamaConfig.from_dict(LLAMA_110M | {"vocab_size": VOCABULARY_SIZE, "use_cache": False})
    return transformers.LlamaForCausalLM(config).train()


def train_model(
    arguments: argparse.Namespace, precision: str, seed: int, samples: torch.Tensor, held_out: torch.Tensor
) -> dict[str, float]:
    def create_inputs(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"input_ids": tokens, "labels": tokens}

    def compute_held_out_loss() -> float:
        return statistics.mean(trainer.evaluate(create_inputs(batch)) for batch in held_out)

    torch.manual_seed(seed)
    model = create_model(arguments.pretrained)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate, betas=(0.9, 0.95), weight_decay=0.1)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, arguments.steps // 10, arguments.steps)
    strategy: dict[str, Any] = {"precision": precision, "optimizer": {"clip_norm": 1.0}}
    strategy |= {"fp8": {"min_width": 0}} if precision == "fp8" else {}
    example = create_inputs(held_out[0])
    trainer = meshwright.compile(model, example, strategy, optimizer=optimizer, device=arguments.device)
    results, steps = {"initial_loss": compute_held_out_loss()}, []
    for batch in samples[torch.randperm(len(samples))].split(arguments.batch_size):
        steps.append(trainer.step(create_inputs(batch)))
        scheduler.step()
    return results | {"final_loss": compute_held_out_loss(), "skipped_count": sum(step.skipped for step in steps)}


def main() -> None:
    arguments = parse_arguments()
    samples, held_out = create_batches(arguments)
    losses = []
    for precision, seed in RUNS:
        results = train_model(arguments, precision, seed, samples, held_out)
        losses.append(results["final_loss"])
        change = losses[-1] / losses[0] - 1
        print(f"{precision}, seed {seed}: {json.dumps(results)}, {change:+.3%} against the first run", flush=True)


if __name__ == "__main__":
    main()
