"""Real architectures and a spread of operators, bit for bit against eager."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import tightfit
from helpers import Net, allocator_peak, assert_same_training, minimum_bytes

pytestmark = pytest.mark.sampled

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
IDS = torch.randint(200, (4, 64), generator=torch.Generator().manual_seed(0))
PIXELS = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": IDS, "labels": IDS, "attention_mask": (IDS > 5).long()}
CLASSES = torch.tensor([0, 1, 1, 0])
IMAGES = {"pixel_values": PIXELS, "labels": CLASSES}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=200, num_key_value_heads=2, **SIZES))


def lora():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_dropout=0.1)
    return peft.get_peft_model(llama(), config)


MODELS = {
    "llama": (llama, TEXT),
    "lora": (lora, TEXT),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=200, n_embd=64, n_layer=3, n_head=4)),
        TEXT,
    ),
    "mixtral": (
        lambda: hf.MixtralForCausalLM(
            hf.MixtralConfig(vocab_size=200, num_key_value_heads=2, num_local_experts=4, **SIZES)
        ),
        {**TEXT, "output_router_logits": True},
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=200, d_model=64, d_ff=128, num_layers=2, decoder_start_token_id=0
            )
        ),
        TEXT,
    ),
    "bert": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(vocab_size=200, **SIZES)),
        {**TEXT, "labels": CLASSES},
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=64, patch_size=8, **SIZES)),
        IMAGES,
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[3, 3])
        ),
        IMAGES,
    ),
}


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_hugging_face_models_train_the_same_within_their_minimum(name, offload, split):
    torch.manual_seed(0)
    build, inputs = MODELS[name]
    model = build()

    def step(model):
        loss = model(**inputs).loss
        loss.backward()
        return loss

    plain_peak = allocator_peak(model, step)
    model.zero_grad()
    # Routing moves with the weights, and the minimum with it.
    options = {"offload": offload, "split": split}
    budget = round(minimum_bytes(model, step, **options) * (1.1 if name == "mixtral" else 1))
    assert_same_training(model, step, budget=budget, **options)
    model.zero_grad()
    assert allocator_peak(model, step) <= min(budget, 0.9 * plain_peak)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "mixtral"])
def test_every_budget_settles_on_a_plan(name):
    build, inputs = MODELS[name]
    model = build()

    def step(model):
        model.zero_grad()
        model(**inputs).loss.backward()

    lowest, highest = minimum_bytes(model, step), allocator_peak(model, step)
    for share in (0.1, 0.4, 0.9, 2):
        tightfit.apply(model, round(lowest + share * (highest - lowest)))
        for _ in range(2):
            step(model)
        for _ in range(2):
            step(model)
            assert tightfit.report(model).mode != "cautious"


def on_images(function):
    return lambda h: function(h.view(4, 16, 16, 16))


OPERATORS = {
    "activations": lambda h: F.mish(F.elu(F.silu(F.hardswish(F.softplus(F.logsigmoid(h)))))),
    "glu": F.glu,
    "softmax": lambda h: h.softmax(0) + h.t().log_softmax(0).t(),
    "reductions": lambda h: h.amax(0) + h.std(0) + h.logsumexp(0) + h.norm(dim=0) + h.max(0)[0],
    "prod": lambda h: h.sigmoid().prod(1),
    "sorting": lambda h: h.sort(1)[0].sin() + h.topk(3)[0].sum(),
    "indexing": lambda h: h[torch.arange(9) * 3].sin().sum() + h.gather(1, h.argsort(1)).cos(),
    "masks": lambda h: torch.where(h > 0, h.exp(), h).masked_fill(h < -1, 0.5).tril().sin(),
    "layout": lambda h: torch.stack([h.roll(3), h.flip(1)]).repeat(1, 2, 1).sin(),
    "norms": lambda h: F.rms_norm(F.layer_norm(h.t(), [256]), [256]) * F.normalize(h.t()),
    "einsum": lambda h: torch.einsum("ij,kj->ik", h, h.sin()).tanh(),
    "strided linear": lambda h: F.linear(h.view(16, 16, 64).transpose(0, 1), h[:9], h[0, :9]).sin(),
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h).sin()).tanh(),
    "attention": on_images(lambda x: F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True)),
    "group norm": on_images(lambda x: F.group_norm(x, 4).sin()),
    "pooling": on_images(lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(x, 2), 2), 3)),
    "upsampling": on_images(
        lambda x: F.interpolate(F.interpolate(x, 20).sin(), 24, mode="bilinear")
    ),
    "padding": on_images(lambda x: F.pad(F.pad(x, [1] * 4, "reflect").sin(), [1] * 4).cos()),
    "unfold": on_images(lambda x: F.fold(F.unfold(x, 3).sin(), 16, 3)),
    "transposed convolution": on_images(lambda x: F.conv_transpose2d(x, x[0].view(16, 16, 4, 4))),
    "channels last": on_images(
        lambda x: F.conv2d(x.contiguous(memory_format=torch.channels_last), x[:, :, :3, :3])
    ),
    "smoothed loss": lambda h: F.cross_entropy(h, h.argmax(1), label_smoothing=0.1),
    "other losses": lambda h: F.binary_cross_entropy_with_logits(h, h.sin()) + F.mse_loss(h, -h),
    "gumbel": lambda h: F.gumbel_softmax(h, hard=True) * h,
    "casts": lambda h: h.double().sin().half().cos().bfloat16().tanh().float(),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name):
    torch.manual_seed(0)
    model = Net(lambda net, h: h + OPERATORS[name](h).tanh().mean(), depth=3)
    budget = minimum_bytes(model)
    assert allocator_peak(tightfit.apply(model, budget)) <= budget
    model.zero_grad()
    assert_same_training(tightfit.remove(model), budget="min")


@pytest.mark.parametrize("split", [False, True])
def test_a_loss_computed_outside_the_model_fits(split):
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.GELU())]
    model = nn.Sequential(nn.Embedding(200, 64), *layers, nn.Linear(64, 500))

    def step(model):
        F.cross_entropy(model(IDS).flatten(0, 1), IDS.flatten()).backward()

    budget = minimum_bytes(model, step, split=split)
    assert_same_training(model, step, budget=budget, split=split)
    model.zero_grad()
    assert allocator_peak(model, step) <= budget
