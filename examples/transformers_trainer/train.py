"""Fine-tunes a chat model to state squares. Apart from the import of Trainer, this is a plain transformers script.

    python train.py --output_dir squares
    torchrun --nproc-per-node 2 train.py --output_dir squares --use_cpu
    python train.py --output_dir squares --resume_from_checkpoint squares/checkpoint-4

Every field of TrainingArguments is an option.
"""

from typing import Any

from meshwright.transformers import Trainer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    TrainingArguments,
)

QUESTIONS = ("Square {}.", "What is {} squared?", "Could you tell me what I get if I multiply {} by itself?")
DEFAULT_ARGUMENTS = {
    "max_steps": 8,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "learning_rate": 1e-4,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_steps": 4,
}


def tokenize_prompt(tokenizer: Any, number: int) -> list[int]:
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": QUESTIONS[number % len(QUESTIONS)].format(number)},
    ]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def create_sample(tokenizer: Any, number: int) -> dict[str, list[int]]:
    """Only the answer has labels."""
    prompt = tokenize_prompt(tokenizer, number)
    answer = tokenizer.encode(f"Easy! {number} times {number} makes {number**2}.{tokenizer.eos_token}")
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def main() -> None:
    parser = HfArgumentParser(TrainingArguments)  # type: ignore[arg-type]
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto", help="the dtype of the weights; by default, the checkpoint's")
    parser.set_defaults(**DEFAULT_ARGUMENTS)
    args, options = parser.parse_args_into_dataclasses()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    trainer = Trainer(
        model,
        args,
        train_dataset=[create_sample(tokenizer, number) for number in range(10, 42)],
        eval_dataset=[create_sample(tokenizer, number) for number in range(2, 6)],
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()

    if trainer.is_world_process_zero():
        saved_model: Any = AutoModelForCausalLM.from_pretrained(args.output_dir)
        prompt = tokenizer.pad({"input_ids": [tokenize_prompt(tokenizer, 7)]}, return_tensors="pt")
        print(tokenizer.decode(saved_model.generate(**prompt, max_new_tokens=16)[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
