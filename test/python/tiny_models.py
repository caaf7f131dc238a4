"""Tiny randomly initialized Hugging Face models, with batches and parallel strategies for them."""

import torch
import transformers

TINY_SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
VOCABULARY_SIZE = 53

#: Maps a model name to the patterns of the weights that tensor parallelism shards along dimensions 0 and 1.
TENSOR_PARALLEL_PATTERNS = {
    "gpt2": ("*.{wte,c_proj}.weight", "*.{c_attn,c_fc}.weight"),
    "llama": ("*.{embed_tokens,q_proj,k_proj,v_proj,gate_proj,up_proj}.weight", "*.{o_proj,down_proj}.weight"),
    "bert": ("*.{word_embeddings,query,key,value,intermediate.dense}.weight", "*.output.dense.weight"),
    "vit": ("*.{q_proj,k_proj,v_proj,fc1}.weight", "*.{o_proj,fc2}.weight"),
}


def create_tiny_model(name, **config_overrides):
    torch.manual_seed(0)
    class_name, model_config = {
        "gpt2": ("GPT2LMHeadModel", {"n_positions": 128, "bos_token_id": 0, "eos_token_id": 0}),
        "llama": ("LlamaForCausalLM", {"num_key_value_heads": 2}),
        "bert": ("BertForMaskedLM", {}),
        "vit": ("ViTForImageClassification", {"image_size": 8, "patch_size": 4, "num_labels": 3}),
    }[name]
    model_class = getattr(transformers, class_name)
    common_config = TINY_SIZES | {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.1}
    return model_class(model_class.config_class(**common_config | model_config | config_overrides)).eval()


def create_batch_for_model(name, padded=False):
    if name == "vit":
        return {"pixel_values": torch.randn(4, 3, 8, 8), "labels": torch.randint(3, (4,))}
    ids = torch.randint(VOCABULARY_SIZE, (4, 8))
    if not padded:
        return {"input_ids": ids, "labels": ids}
    is_token = torch.arange(8) < torch.tensor([[8], [3], [6], [7]])
    return {"input_ids": ids, "attention_mask": is_token.long(), "labels": ids.masked_fill(~is_token, -100)}


def create_dp_tp_strategy(name):
    row_pattern, column_pattern = TENSOR_PARALLEL_PATTERNS[name]
    return {
        "meshes": {"world": {"axes": ["dp", "tp"], "shape": [2, 2]}},
        "place": [
            {"match": "pixel_values" if name == "vit" else "input_ids", "placements": ["shard(0)", "replicate"]},
            {"match": row_pattern, "placements": ["replicate", "shard(0)"]},
            {"match": column_pattern, "placements": ["replicate", "shard(1)"]},
        ],
    }
