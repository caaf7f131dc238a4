"""Tests that attention masks import as structure: `causal`, `window`, a key mask and nn.sequence_mask."""

import math
import re

import pytest
import torch
import transformers
from meshwright.importer import import_model
from oracle import FunctionModule, assert_same_gradients
from tiny_models import TINY_SIZES, VOCABULARY_SIZE
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
SCALING = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
LLAMA3_SCALING = SCALING | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CAUSAL, WINDOWED = "causal = true", "causal = true, window = 3"
#: Maps a name to a model class, its configuration, and the attributes of its distinct attention ops.
MODELS = {
    "llama": ("LlamaForCausalLM", {}, [CAUSAL]),
    "llama3": ("LlamaForCausalLM", {"rope_parameters": LLAMA3_SCALING}, [CAUSAL]),
    "qwen2_yarn": ("Qwen2ForCausalLM", {"rope_parameters": SCALING | {"rope_type": "yarn"}}, [CAUSAL]),
    "qwen3": ("Qwen3ForCausalLM", LAYER_TYPES | {"use_sliding_window": True}, [WINDOWED, CAUSAL]),
    "mistral": ("MistralForCausalLM", {"sliding_window": 4096}, ["causal = true, window = 4096"]),
    # A soft cap needs the eager implementation.
    "gemma2": ("Gemma2ForCausalLM", LAYER_TYPES | {"attn_implementation": "eager"}, [WINDOWED, CAUSAL]),
    "gemma3": ("Gemma3ForCausalLM", LAYER_TYPES, [WINDOWED, CAUSAL]),
    "phi3": ("Phi3ForCausalLM", {"sliding_window": 3}, [WINDOWED]),
    "gpt2": ("GPT2LMHeadModel", {}, [CAUSAL]),
    "bert": ("BertForMaskedLM", {}, [""]),
    "modernbert": ("ModernBertForMaskedLM", {"local_attention": 4}, ["", "window = 3"]),
}


def create_model(name):
    torch.manual_seed(0)
    class_name, options, _ = MODELS[name]
    model_class = getattr(transformers, class_name)
    config = TINY_SIZES | {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.1, "max_position_embeddings": 256}
    config |= {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
    config |= {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "cls", "sep")}
    return model_class(model_class.config_class(**config | options)).eval()


def create_batch(layout, length=8):
    ids = torch.randint(VOCABULARY_SIZE, (2, length))
    positions = torch.arange(length)
    if layout == "padded":
        is_token = torch.stack([positions >= 2, positions < 5])
        return {"input_ids": ids, "attention_mask": is_token.long(), "labels": ids.masked_fill(~is_token, -100)}
    if layout == "packed":
        return {"input_ids": ids, "position_ids": torch.stack([positions % 5, (positions + 4) % 6]), "labels": ids}
    return {"input_ids": ids, "labels": ids}


def list_attention_ops(text):
    """Returns the attributes other than `scale`, and the mask's type, of each distinct attention op."""
    ops = []
    for attributes, types in re.findall(r"nn\.attention [^{:]*(?:\{(.*?)\} )?: \(?([^)]*?)(?:\)| loc)", text):
        mask_type = "".join(re.findall(r"tensor<(\w+)>", types)[3:])
        ops.append((", ".join(re.findall(r"causal = true|window = \d+", attributes)), mask_type))
    return list(dict.fromkeys(ops))


@pytest.mark.parametrize("name", MODELS)
def test_model_imports_as_structure_without_stored_constants(name):
    model = create_model(name)
    # A constant of more than 128 elements would be stored.
    mask_types = {"plain": "", "padded": "2x1x1x131xi1", "packed": "2x1x131x131xi1"}
    if "bert" in name:
        del mask_types["packed"]
    for layout, mask_type in mask_types.items():
        imported = import_model(model, create_batch(layout, 131), supplies_weights=True).training
        assert list_attention_ops(imported.text) == [(attributes, mask_type) for attributes in MODELS[name][2]]
        assert ("nn.sequence_mask" in imported.text) == (layout == "packed")
        assert not imported.constants


@pytest.mark.parametrize(
    ("name", "layout"),
    [("gemma2", "packed"), ("gemma3", "packed"), ("gpt2", "packed"), ("qwen3", "padded"), ("modernbert", "padded")],
)
def test_model_matches_pytorch(name, layout):
    assert_same_gradients(create_model(name), create_batch(layout))


def test_flattened_batch_matches_pytorch():
    samples = [{"input_ids": torch.randint(VOCABULARY_SIZE, (length,)).tolist()} for length in (5, 1, 7)]
    assert_same_gradients(create_model("phi3"), dict(transformers.DataCollatorWithFlattening()(samples)))


def test_position_ids_shared_by_all_rows_give_one_sequence_mask():
    batch = create_batch("packed")
    batch["position_ids"] = batch["position_ids"][:1].int()
    text = import_model(create_model("phi3"), batch).training.text
    assert list_attention_ops(text) == [(WINDOWED, "1x1x8x8xi1")]


def create_ones(n, dtype=torch.bool):
    return torch.ones(n, n, dtype=dtype)


def create_distances(n):
    """Returns the index of the query minus that of the key."""
    return torch.arange(n)[:, None] - torch.arange(n)


def compare_sequence_ids(ids, step=1):
    sequence_ids = (ids.diff(prepend=ids[:, :1]) != step).cumsum(-1)
    return (sequence_ids[:, :, None] == sequence_ids[:, None, :])[:, None]


def compare_positions(ids):
    return ids[:, None, None, :] <= ids[:, None, :, None]


STORED_BAND = create_ones(9).tril().triu(-2)
KEY_MASK, DENSE_MASK, BIAS = "2x1x1x6xi1", "6x6xi1", "6x6xf32"
MIN = torch.finfo(torch.float32).min
#: Maps a name to a function of the length and an integer input, and the expected attributes and mask type.
SYMBOLIC_MASKS = {
    "tril": (lambda n, _: create_ones(n).tril(), CAUSAL, ""),
    "in_place": (lambda n, _: ~create_ones(n).triu_(1), CAUSAL, ""),
    "transposed": (lambda n, _: create_ones(n, torch.float32).triu().T == 1, CAUSAL, ""),
    "sliced": (lambda n, _: create_ones(n + 3).tril()[None, None, 2 : n + 2, 2 : n + 2], CAUSAL, ""),
    "infinite_bias": (lambda n, _: torch.nn.Transformer.generate_square_subsequent_mask(n), CAUSAL, ""),
    "minimum_bias": (lambda n, _: (1 - create_ones(n, torch.float32).tril()) * MIN, CAUSAL, ""),
    "float_indices": (lambda n, _: torch.arange(n).float() <= torch.arange(n).float().view(n, 1), CAUSAL, ""),
    "tril_triu": (lambda n, _: create_ones(n).tril().triu(-2), WINDOWED, ""),
    "difference": (lambda n, _: (torch.ones(n, n).tril() - torch.ones(n, n).tril(-3)).log(), WINDOWED, ""),
    "negated_or": (lambda n, _: ~((create_distances(n) < 0) | (create_distances(n) >= 3)), WINDOWED, ""),
    "long_window": (lambda n, _: create_distances(n).abs() < 100_000, "window = 100000", ""),
    "key_mask": (lambda n, ids: create_ones(n).tril() & (ids != 0)[:, None, None], CAUSAL, KEY_MASK),
    "product": (lambda n, ids: (torch.ones(n, n).tril() * ids[:, None, None]).bool(), CAUSAL, KEY_MASK),
    "filled": (
        lambda n, ids: torch.full((n, n), -math.inf).triu(1).masked_fill(ids[:, None, None] == 0, -math.inf),
        *(CAUSAL, KEY_MASK),
    ),
    "packed": (lambda n, ids: compare_sequence_ids(ids) & compare_positions(ids), CAUSAL, "2x1x6x6xi1"),
    "alibi": (lambda n, _: (create_distances(n) * -0.5).masked_fill(create_distances(n) < 0, -math.inf), CAUSAL, BIAS),
    "shifted": (lambda n, _: create_ones(n).tril(1), "", DENSE_MASK),
    "strict": (lambda n, _: create_ones(n).tril(-1), CAUSAL, DENSE_MASK),
    "asymmetric": (lambda n, _: create_ones(n).tril(1).triu(-2), "window = 3", DENSE_MASK),
    "prefix": (lambda n, _: (create_distances(n) >= 0) | (torch.arange(n) < 3), "", DENSE_MASK),
    "two_bands": (lambda n, _: create_distances(n).abs() != 1, "", DENSE_MASK),
    # The first query sees no key, so its finite biases cancel.
    "strict_minimum": (lambda n, _: torch.full((n, n), MIN).triu(), "", BIAS),
    "unpacked_positions": (lambda n, ids: compare_positions(ids), "", "2x1x6x6xi1"),
}
MASKS = SYMBOLIC_MASKS | {
    "stored": (lambda n, _: STORED_BAND[:n, :n], WINDOWED, ""),
    "other_step": (lambda n, ids: compare_sequence_ids(ids, 0) & compare_positions(ids), "", "2x1x6x6xi1"),
}
IDS = torch.tensor([[0, 1, 2, 0, 1, 1], [3, 4, 5, 6, 0, 0]])


def create_attention_module(names, length=6):
    def compute_attention(a, b, ids):
        return torch.stack([scaled_dot_product_attention(a, b, b, MASKS[name][0](length, ids)) for name in names]).sum(
            0
        )

    return FunctionModule(compute_attention, (2, 1, length, 4))


@pytest.mark.parametrize("name", MASKS)
def test_hand_written_mask_imports_as_structure(name):
    text = import_model(create_attention_module([name]), {"ids": IDS}).training.text
    assert list_attention_ops(text) == [MASKS[name][1:]]


def test_hand_written_masks_match_pytorch():
    # PyTorch's fused kernel computes a wrong gradient for a query whose biases are all the minimum.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same_gradients(create_attention_module(MASKS), {"ids": IDS})


def test_multihead_attention_separates_the_causal_mask_from_key_padding():
    class Encoder(torch.nn.MultiheadAttention):
        def forward(self, x, padding):
            causal_mask = ~create_ones(6).tril()
            return super().forward(x, x, x, padding, need_weights=False, attn_mask=causal_mask)[0].square().mean()

    module, batch = Encoder(8, 2), {"x": torch.randn(6, 2, 8), "padding": IDS == 1}
    assert list_attention_ops(import_model(module, batch).training.text) == [(CAUSAL, KEY_MASK)]
    assert_same_gradients(module, batch)


class StorageLimit(TorchDispatchMode):
    """Fails if an op returns a CPU tensor of more than `max_bytes`."""

    def __init__(self, max_bytes):
        super().__init__()
        self.max_bytes = max_bytes

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.device.type == "cpu":
            assert result.untyped_storage().nbytes() <= self.max_bytes, func
        return result


def test_import_allocates_no_quadratic_tensor():
    length = 4096
    modules = [
        (create_attention_module(SYMBOLIC_MASKS, length), {"ids": torch.ones(2, length, dtype=torch.int64)}),
        *((create_model("gemma3"), create_batch(layout, length)) for layout in ("plain", "padded", "packed")),
    ]
    for module, batch in modules:
        with StorageLimit(length * length // 8):
            assert not import_model(module, batch, supplies_weights=True).training.constants


def test_import_of_t5_does_not_fold_its_relative_positions():
    length = 2048
    config = transformers.T5Config(vocab_size=VOCABULARY_SIZE, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model, batch = transformers.T5ForConditionalGeneration(config).eval(), create_batch("padded", length)
    batch["decoder_input_ids"] = batch["input_ids"].clone()
    with StorageLimit(length * length // 8):
        assert not import_model(model, batch, supplies_weights=True).training.constants


def test_op_without_a_rule_folds_a_symbolic_constant():
    module = FunctionModule(lambda a, b: a * create_distances(4).sort(0, descending=True).values + b, (4, 4))
    assert_same_gradients(module, {})
