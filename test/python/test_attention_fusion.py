"""Tests that attention written with matmuls and a softmax imports as nn.attention, with PyTorch's results."""

import math
import re

import meshwright
import pytest
import torch
import transformers
from meshwright.importer import import_model
from oracle import FunctionModule, assert_same_gradients, compute_weighted_mean_square
from tiny_models import TINY_SIZES, VOCABULARY_SIZE
from torch.nn.functional import dropout
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention, GptOssRotaryEmbedding

MIN = torch.finfo(torch.float32).min
#: Left padding, right padding, and a sample without tokens.
IS_TOKEN = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0]])
KEY_MASK = "3x1x1x6xi1"
GEMMA2_OPTIONS = {"sliding_window": 3, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8}
T5_OPTIONS = {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1}
#: Maps a name to a model class, its configuration, and its distinct attention ops for a padded batch.
MODELS = {
    "llama": ("LlamaForCausalLM", {}, [f"causal finite_mask {KEY_MASK}"]),
    "gemma2": (
        "Gemma2ForCausalLM",
        GEMMA2_OPTIONS | {"num_hidden_layers": 2},
        [f"causal window=3 soft_cap=0.5 finite_mask {KEY_MASK}", f"causal soft_cap=0.5 finite_mask {KEY_MASK}"],
    ),
    "gpt2": ("GPT2LMHeadModel", {}, [f"causal finite_mask {KEY_MASK}"]),
    "bert": ("BertForMaskedLM", {}, [f"finite_mask {KEY_MASK}"]),
    "t5": (
        "T5ForConditionalGeneration",
        T5_OPTIONS,
        ["finite_mask 3x4x6x6xf32", "causal 1x4x6x6xf32", f"finite_mask {KEY_MASK}"],
    ),
    "bloom": ("BloomForCausalLM", {}, ["finite_mask 3x4x6x6xf32"]),
    "mpt": ("MptForCausalLM", {"max_seq_len": 8}, ["finite_mask 3x4x6x6xf32"]),
}


def create_config(config_class, **options):
    config = TINY_SIZES | {"num_hidden_layers": 1, "vocab_size": VOCABULARY_SIZE, "initializer_range": 0.1}
    config |= {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False, "attn_implementation": "eager"}
    config |= {f"{token}_token_id": 0 for token in ("pad", "bos", "eos")}
    return config_class(**config | options)


def create_model(name, **overrides):
    class_name, options, _ = MODELS[name]
    model_class = getattr(transformers, class_name)
    model = model_class(create_config(model_class.config_class, **options | overrides)).eval()
    if name == "bloom":
        # Bloom's GELU is a torch.autograd.Function, which cannot be exported.
        model.transformer.h[0].mlp.gelu_impl = torch.nn.GELU("tanh")
    return model


def create_batch():
    """The padding has labels too, so the loss depends on the queries whose keys are all masked."""
    ids = torch.randint(1, VOCABULARY_SIZE, IS_TOKEN.shape)
    return {"input_ids": ids, "attention_mask": IS_TOKEN, "labels": ids}


def describe_attention_ops(module, batch):
    """Returns the attributes other than `scale`, and the types of the mask and the sinks, of each distinct op."""
    text = import_model(module, batch, supplies_weights=True).training.text
    ops = []
    for attributes, types in re.findall(r"nn\.attention [^{:]*(?:\{(.*?)\} )?: \(?([^)]*?)(?:\)| loc)", text):
        pairs = [pair for pair in attributes.split(", ") if pair and not pair.startswith(("scale", "nn.name"))]
        words = [pair.removesuffix(" = true").replace(" = ", "=") for pair in pairs]
        ops.append(" ".join([*words, *re.findall(r"tensor<(\w+)>", types)[3:]]))
    assert bool(ops) != ("nn.softmax" in text)
    return list(dict.fromkeys(ops))


@pytest.mark.parametrize("name", MODELS)
def test_padded_model_is_fused_and_matches_pytorch(name):
    model, batch = create_model(name), create_batch()
    if name == "t5":
        batch["decoder_input_ids"] = batch["input_ids"].flip(1)
    assert describe_attention_ops(model, batch) == MODELS[name][2]
    assert_same_gradients(model, batch)


@pytest.mark.parametrize(("name", "expected_op"), [("llama", "causal"), ("mpt", "causal 1x4x1x6xf32")])
def test_unpadded_model_needs_no_finite_mask(name, expected_op):
    batch = create_batch()
    del batch["attention_mask"]
    assert describe_attention_ops(create_model(name), batch) == [expected_op]


def test_padding_of_gemma2_is_not_computed():
    model, ids = create_model("gemma2"), torch.randint(VOCABULARY_SIZE, (4, 32))
    is_token = torch.arange(32) < torch.tensor([[32], [3], [9], [5]])
    batch = {"input_ids": ids, "attention_mask": is_token.long(), "labels": ids.masked_fill(~is_token, -100)}
    trainer = meshwright.compile(model, batch)
    assert trainer.step(batch).loss == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    assert trainer.packing_size is not None


def test_half_precision_model_is_fused_with_its_dropout():
    model, batch = create_model("llama", attention_dropout=0.25).bfloat16().train(), create_batch()
    assert describe_attention_ops(model, batch) == [f"causal p=0.25 finite_mask {KEY_MASK}"]


@pytest.mark.parametrize("name", ["mpt", "t5"])
def test_finite_mask_with_a_bias_stays_finite_in_half_precision(name):
    model, batch = create_model(name), create_batch()
    if name == "t5":
        batch["decoder_input_ids"] = batch["input_ids"].flip(1)
    expected = model(**batch).logits
    actual = meshwright.compile(model, batch, {"precision": "bf16"}).predict(batch)["logits"]
    assert (actual - expected).norm() < 2e-2 * expected.norm()


class GptOssAttentionModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config = create_config(transformers.GptOssConfig, sliding_window=3)
        self.rotary, self.attention = GptOssRotaryEmbedding(self.config), GptOssAttention(self.config, 0)
        torch.nn.init.normal_(self.attention.sinks)

    def forward(self, x, attention_mask):
        mask = create_sliding_window_causal_mask(self.config, x, attention_mask, None)
        return compute_weighted_mean_square(self.attention(x, self.rotary(x, torch.arange(6)[None]), mask)[0])


def test_gpt_oss_attention_is_fused_with_its_sinks():
    module, batch = GptOssAttentionModel(), {"x": torch.randn(3, 6, 32), "attention_mask": IS_TOKEN}
    assert describe_attention_ops(module, batch) == [f"causal window=3 has_sinks {KEY_MASK} 4xf32"]
    assert_same_gradients(module, batch)


def create_future_mask():
    return torch.ones(6, 6).tril() == 0


def create_bias(is_masked):
    return torch.where(is_masked, MIN, 0.0)


def apply_softmax_with_sinks(scores, sinks):
    return torch.cat([scores, sinks.expand(3, 2, 6, 1)], -1).softmax(-1)[..., :-1]


def compute_stable_softmax(scores):
    return (scores - scores.detach().amax(-1, keepdim=True)).softmax(-1)


#: Maps a name to the probabilities as a function of the scores, the padding and a weight, and the expected op.
FUSED_FORMS = {
    "nanogpt": (lambda s, *_: (s * 0.3).masked_fill(create_future_mask(), -math.inf).softmax(-1), "causal"),
    "scaled_after_fill": (lambda s, *_: (s.masked_fill(create_future_mask(), -math.inf) / 3).softmax(3), "causal"),
    "causal_fill": (lambda s, *_: torch.where(~create_future_mask(), s, -1e9).softmax(-1), "causal"),
    "key_fill": (lambda s, pad, _: s.masked_fill(pad, -1e9).softmax(-1), f"finite_mask {KEY_MASK}"),
    "two_fills": (
        lambda s, pad, _: s.masked_fill(pad, MIN).masked_fill(create_future_mask(), MIN).softmax(-1),
        f"causal finite_mask {KEY_MASK}",
    ),
    "two_biases": (
        lambda s, pad, _: (s + create_bias(create_future_mask()) + create_bias(pad)).softmax(-1),
        "finite_mask 3x1x6x6xf32",
    ),
    "trained_bias": (
        lambda s, _, w: (w[0, :, :, :1].mT + s).masked_fill(create_future_mask(), -math.inf).softmax(-1),
        "causal 1x2x1x6xf32",
    ),
    "input_bias": (
        lambda s, pad, _: (s + pad * MIN + create_bias(create_future_mask())).softmax(-1),
        "causal finite_mask 3x1x1x6xf32",
    ),
    "soft_cap": (lambda s, *_: compute_stable_softmax(2 * (s / torch.tensor(3.0)).tanh()), "soft_cap=2.0"),
    "shared_sink": (lambda s, _, w: apply_softmax_with_sinks(s, w[0, 0, 0, 0]), "has_sinks 2xf32"),
}
UNFUSED_FORMS = {
    "other_dimension": lambda s, *_: s.softmax(-2),
    "small_fill": lambda s, pad, _: s.masked_fill(pad, -5).softmax(-1),
    "bias_after_fill": lambda s, pad, w: (s.masked_fill(pad, -1e9) + w[..., :1].mT).softmax(-1),
    "trained_bias_before_fill": lambda s, pad, w: (s + w[..., :1].mT).masked_fill(pad, MIN).softmax(-1),
    "cap_after_mask": lambda s, pad, _: (s + create_bias(pad)).tanh().softmax(-1),
    "sink_per_query": lambda s, _, w: apply_softmax_with_sinks(s, w[..., :1]),
    "scores_as_bias": lambda s, *_: (s + s).softmax(-1),
    "scores_used_twice": lambda s, *_: (s + s.mT).softmax(-1),
    "two_dropouts": lambda s, *_: dropout(dropout(s.softmax(-1))),
}


def create_attention_module(functions):
    def compute_attention(a, b, pad):
        return sum(function(a @ b.mT, pad, a) @ b.sin() for function in functions)

    return FunctionModule(compute_attention, (3, 2, 6, 4)), {"pad": IS_TOKEN[:, None, None] == 0}


@pytest.mark.parametrize("name", FUSED_FORMS)
def test_hand_written_attention_is_fused(name):
    function, expected_op = FUSED_FORMS[name]
    assert describe_attention_ops(*create_attention_module([function])) == [expected_op]


def test_hand_written_attention_matches_pytorch():
    assert_same_gradients(*create_attention_module([function for function, _ in FUSED_FORMS.values()]))


@pytest.mark.parametrize("name", UNFUSED_FORMS)
def test_other_computation_is_not_fused(name):
    assert describe_attention_ops(*create_attention_module([UNFUSED_FORMS[name]])) == []


def test_attention_without_heads_is_fused_with_and_without_gradients():
    def compute_attention(a, b):
        with torch.no_grad():
            reference = (b @ a.mT).softmax(-1) @ a
        return torch.bmm(torch.bmm(a, b.mT).masked_fill(create_future_mask(), -math.inf).softmax(-1), b) - reference

    module = FunctionModule(compute_attention, (3, 6, 4))
    assert describe_attention_ops(module, {}) == ["", "causal"]
    assert_same_gradients(module, {})


def test_einsum_attention_is_fused():
    def compute_attention(a, b, pad):
        scores = torch.einsum("bhid,bhjd->bhij", a[:, :, :5], b) + create_bias(pad)
        return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), b[..., :3])

    module, batch = FunctionModule(compute_attention, (3, 2, 6, 4)), {"pad": IS_TOKEN[:, None, None] == 0}
    assert describe_attention_ops(module, batch) == [f"finite_mask {KEY_MASK}"]
    assert_same_gradients(module, batch)


class ProbabilityModel(torch.nn.MultiheadAttention):
    """Stores the attention probabilities in an attribute, and returns them if `returns_probabilities`."""

    def forward(self, x, returns_probabilities):
        y, self.probabilities = super().forward(x, x, x, average_attn_weights=False)
        return {"loss": y.square().mean()} | ({"probabilities": self.probabilities} if returns_probabilities else {})


@pytest.mark.parametrize(("returns_probabilities", "expected_ops"), [(False, [""]), (True, [])])
def test_attention_is_fused_unless_its_probabilities_are_an_output(returns_probabilities, expected_ops):
    batch = {"x": torch.randn(6, 3, 8), "returns_probabilities": returns_probabilities}
    assert describe_attention_ops(ProbabilityModel(8, 2), batch) == expected_ops
