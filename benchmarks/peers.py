"""What an expert would do by hand. Each peer takes a model and a batch, and returns a step."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

_BLOCKS = ("DecoderLayer", "Block", "BertLayer", "ViTLayer", "BottleNeckLayer")
_SELECTIVE_SAVES = [
    getattr(torch.ops.aten, name).default
    for name in (
        "mm",
        "addmm",
        "bmm",
        "convolution",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    )
]
_LOSS_CHUNK_ROWS = 128


def eager(model, batch):
    return lambda: model(**batch).loss.backward()


def blocks_of(model):
    named = [m for m in model.modules() if type(m).__name__.endswith(_BLOCKS)]
    inner = {part for block in named for child in block.children() for part in child.modules()}
    return [block for block in named if block not in inner]


def selective_options(selective):
    context_fn = partial(create_selective_checkpoint_contexts, _SELECTIVE_SAVES)
    return {"context_fn": context_fn} if selective else {}


def checkpoint_blocks(model, share=1.0, selective=False):
    blocks, options = blocks_of(model), selective_options(selective)
    for block in blocks[: round(share * len(blocks))]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def checkpointed(model, batch, share=1.0, selective=False, chunk_loss=True):
    checkpoint_blocks(model, share, selective)
    if chunk_loss and has_chunked_loss(model):
        return lambda: chunked_loss(model, batch).backward()
    return eager(model, batch)


def inductor(model, batch, share=0.3):
    compiled = torch.compile(model)

    def step():
        with torch._functorch.config.patch(activation_memory_budget=share):
            compiled(**batch).loss.backward()

    return step


def has_chunked_loss(model):
    return hasattr(model, "lm_head") and hasattr(F, "linear_cross_entropy")


def chunked_loss(model, batch):
    """The model with its head and loss rewritten so that the logits never exist."""
    labels = batch["labels"]
    if model.config.is_encoder_decoder:
        encoded = model.encoder(input_ids=batch["input_ids"])[0]
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
        hidden = model.decoder(input_ids=shifted, encoder_hidden_states=encoded)[0]
        hidden = hidden * model.config.d_model**-0.5
    else:
        hidden = model.base_model(input_ids=batch["input_ids"])[0]
        labels = F.pad(labels, (0, 1), value=-100)[:, 1:]
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=_LOSS_CHUNK_ROWS)
    rows = hidden.flatten(0, 1)
    return F.linear_cross_entropy(rows, model.lm_head.weight, labels.flatten(), options=options)


HAND_TUNED = "every block, chunked loss"
PEERS = {
    "every block": partial(checkpointed, chunk_loss=False),
    HAND_TUNED: checkpointed,
    "half the blocks": partial(checkpointed, share=0.5),
    "selective": partial(checkpointed, selective=True),
    "inductor": inductor,
}
