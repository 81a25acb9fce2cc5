"""DPO with Accelerate: generation, a reference pass, then two policy forwards and one backward.
The policy learns to prefer the manual's own words to what it would have written."""

import accelerate
import peft
import torch
import torch.nn.functional as F
import transformers as hf
from texts import passages

import tightfit

MODEL = "distilbert/distilgpt2"
BUDGET = "600MiB"
SAMPLED = 4


def build():
    hf.set_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(MODEL), config)


def log_probability(model, ids):
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))


def train(model, budget, steps=6, most_tokens=96):
    if budget:
        tightfit.apply(model, budget)  # The only new line.

    tokenizer, accelerator = hf.AutoTokenizer.from_pretrained(MODEL), accelerate.Accelerator()
    policy, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4))
    text = tokenizer(" ".join(passages(64, 100)), return_tensors="pt", verbose=False).input_ids[0]
    hf.set_seed(0)
    losses = []
    for _ in range(steps):
        length = int(torch.randint(most_tokens * 3 // 4, most_tokens, ()))
        starts = torch.randint(len(text) - length, (4,))
        chosen = torch.stack([text[at : at + length] for at in starts]).to(accelerator.device)
        prompts = chosen[:, :-SAMPLED]
        rejected = policy.eval().generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=SAMPLED,
            max_new_tokens=SAMPLED,
            do_sample=True,
            pad_token_id=tokenizer.eos_token_id,
        )
        # tightfit leaves this pass alone, so it goes row by row to keep its logits small.
        with torch.no_grad(), policy.disable_adapter():
            rows = [log_probability(policy, row[None]) for row in (*chosen, *rejected)]
            reference = torch.cat(rows).view(2, -1)

        policy.train()
        margin = log_probability(policy, chosen) - log_probability(policy, rejected)
        loss = -F.logsigmoid(0.1 * (margin - (reference[0] - reference[1]))).mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    model = build()
    print(train(model, BUDGET))
    print(tightfit.report(model))
