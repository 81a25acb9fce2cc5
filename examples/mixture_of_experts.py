"""A mixture of experts that loops over the experts in use, so that its operators and their shapes
change in every step."""

import torch
import transformers as hf
from texts import passages

import tightfit

BUDGET = "380MiB"


def build(width=256, layers=4):
    torch.manual_seed(0)
    config = hf.MixtralConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=8,
        experts_implementation="eager",
        output_router_logits=True,
        use_cache=False,
    )
    return hf.MixtralForCausalLM(config)


def train(model, budget, steps=8, length=384):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    if budget:
        tightfit.apply(model, budget, optimizer=optimizer)  # The only new line.

    text = torch.tensor(list(" ".join(passages(100, 200)).encode()), device=model.device)
    torch.manual_seed(0)
    losses = []
    for _ in range(steps):
        ids = torch.stack(
            [text[at : at + length] for at in torch.randint(len(text) - length, (8,))]
        )
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    model = build()
    print(train(model, BUDGET))
    print(tightfit.report(model))
