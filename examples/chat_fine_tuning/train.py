"""Fine-tunes a pretrained chat model on the assistant's turns of conversations, and prints one answer of the result.

    python train.py
    python train.py --model NAME --data conversations.jsonl --device cuda
    torchrun --nproc-per-node 8 train.py --model NAME --data conversations.jsonl --device cuda --full

docs/guide/chat-fine-tuning.md describes the data and the options.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import meshwright
import peft
import torch
import transformers

IGNORE_INDEX = -100
#: Each batch shape is traced once, so batch lengths are rounded up to a multiple of this.
LENGTH_MULTIPLE = 64
#: The weights, the configuration and the tokenizer, without the other formats that a repository may have.
SNAPSHOT_PATTERNS = ["model*.safetensors", "*.json", "*.jinja", "*.txt", "*.model"]

Conversation = list[dict[str, Any]]
Sample = dict[str, list[int]]


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or directory")
    add_argument("--data", type=Path, default=Path(__file__).with_name("conversations.jsonl"), help="a JSONL file")
    add_argument("--output", type=Path, default=Path("tuned"), help="the directory for the adapter or the model")
    add_argument("--overwrite", action="store_true", help="replace the weights in --output")
    add_argument("--full", action="store_true", help="train all weights instead of a LoRA adapter")
    add_argument("--lora-rank", type=parse_positive_integer, default=16)
    add_argument("--learning-rate", type=float, help="by default 5e-4, or 5e-5 with --full")
    add_argument("--epochs", type=parse_positive_integer, default=3)
    add_argument("--batch-size", type=parse_positive_integer, default=4, help="samples per step, over all ranks")
    add_argument("--max-length", type=parse_positive_integer, default=2048, help="longer samples are truncated")
    add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    add_argument("--prompt", default="What is the capital of Norway?", help="the question to answer after training")
    arguments = parser.parse_args()
    if not arguments.data.is_file():
        parser.error(f"--data is {arguments.data}, which is not a file")
    if arguments.output.exists() and not arguments.overwrite:
        parser.error(f"--output is {arguments.output}, which exists; choose another directory, or pass --overwrite")
    if arguments.learning_rate is None:
        arguments.learning_rate = 5e-5 if arguments.full else 5e-4
    return arguments


def render_conversation(tokenizer: Any, messages: Conversation) -> Iterator[tuple[str, list[range]]]:
    """Yields the text of `messages`, and the character ranges of the assistant's turns in it.

    A template that rewrites earlier turns, for example to remove their reasoning, gives one text per turn.
    """
    text, ranges = "", list[range]()
    for index, message in enumerate(messages):
        if index == 0 or message["role"] != "assistant":
            continue
        prompt = tokenizer.apply_chat_template(messages[:index], tokenize=False, add_generation_prompt=True)
        if not prompt.startswith(text):
            yield text, ranges
            ranges = []
        text = tokenizer.apply_chat_template(messages[: index + 1], tokenize=False)
        if not text.startswith(prompt):
            sys.exit(f"the chat template's generation prompt {prompt!r} is not a prefix of the turn {text!r}")
        ranges.append(range(len(prompt), len(text)))
    if ranges:
        yield text, ranges


def create_samples(tokenizer: Any, messages: Conversation, max_length: int) -> Iterator[Sample]:
    """Yields samples that have labels only on the assistant's turns, and omits those that truncation leaves none."""
    for text, ranges in render_conversation(tokenizer, messages):
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        input_ids = encoding["input_ids"][:max_length]
        labels = [
            token if any(end - 1 in turn for turn in ranges) else IGNORE_INDEX
            for token, (_, end) in zip(input_ids, encoding["offset_mapping"], strict=False)
        ]
        if any(label != IGNORE_INDEX for label in labels):
            yield {"input_ids": input_ids, "labels": labels}


def read_samples(path: Path, tokenizer: Any, max_length: int) -> list[Sample]:
    samples: list[Sample] = []
    with path.open(encoding="utf-8") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    samples += create_samples(tokenizer, json.loads(line)["messages"], max_length)
            except (ValueError, KeyError, TypeError) as error:
                sys.exit(f'{path}:{line_number}: {error!r}; expected {{"messages": [{{"role": ..., "content": ...}}]}}')
    if not samples:
        sys.exit(f"{path} has no assistant turn within the first {max_length} tokens (--max-length) of a conversation")
    return samples


def create_model(arguments: argparse.Namespace, snapshot_directory: Path) -> Any:
    """Returns the model on the meta device, so that no process allocates the complete weights."""
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        if (snapshot_directory / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(snapshot_directory)
        if not arguments.full:
            rank = arguments.lora_rank
            adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            model = peft.get_peft_model(model, adapter)
    return model.train()


def train_model(arguments: argparse.Namespace, tokenizer: Any, snapshot_directory: Path) -> int:
    """Trains and saves the model, and returns this process's rank."""
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=LENGTH_MULTIPLE)
    # With equal seeds, all ranks load the same global batches.
    loader = torch.utils.data.DataLoader[Sample](
        read_samples(arguments.data, tokenizer, arguments.max_length),  # type: ignore[arg-type]
        batch_size=arguments.batch_size,
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
        collate_fn=lambda samples: {**collator(samples), "use_cache": False},
    )
    torch.manual_seed(0)
    model = create_model(arguments, snapshot_directory)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=arguments.learning_rate, weight_decay=0)
    step_count = arguments.epochs * len(loader)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, step_count // 20, step_count)
    trainer = meshwright.compile(
        model,
        next(iter(loader)),
        {"optimizer": {"clip_norm": 1.0}},
        optimizer=optimizer,
        device=arguments.device,
        load=snapshot_directory,
    )
    for _ in range(arguments.epochs):
        for batch in loader:
            step = trainer.step(batch)
            scheduler.step()
            # Reading the loss waits for the GPU, so a long run logs only some steps.
            if step.number % max(step_count // 50, 1) == 0:
                loss = step.loss
                if trainer.rank == 0:
                    print(f"step {step.number}/{step_count}: loss {loss:.4f}", flush=True)
    trainer.save_pretrained(arguments.output, overwrite=arguments.overwrite)
    return trainer.rank


def generate_answer(arguments: argparse.Namespace, tokenizer: Any) -> str:
    """Loads the saved weights without Meshwright, and answers `arguments.prompt` on the CPU."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.output if arguments.full else arguments.model
    )
    if not arguments.full:
        model = peft.PeftModel.from_pretrained(model, arguments.output, torch_device="cpu")
    messages = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return str(tokenizer.decode(tokens, skip_special_tokens=True))


def main() -> None:
    arguments = parse_arguments()
    snapshot_directory = Path(arguments.model)
    if not snapshot_directory.is_dir():
        snapshot_directory = Path(huggingface_hub.snapshot_download(arguments.model, allow_patterns=SNAPSHOT_PATTERNS))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(snapshot_directory, padding_side="right")
    if not tokenizer.chat_template:
        sys.exit(f"--model is {arguments.model}, which has no chat template; expected an instruction-tuned model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    if train_model(arguments, tokenizer, snapshot_directory) == 0:
        tokenizer.save_pretrained(arguments.output)
        print(f"user: {arguments.prompt}\nassistant: {generate_answer(arguments, tokenizer)}")


if __name__ == "__main__":
    main()
