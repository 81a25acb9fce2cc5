"""LoRA with TRL's SFTTrainer, which attaches the adapters itself, and switches on the model's own
checkpointing and a head of its own."""

import tempfile

import datasets
import peft
import transformers as hf
import trl
from texts import passages

import tightfit

MODEL = "distilbert/distilgpt2"
BUDGET = "1500MiB"


def build():
    return hf.AutoModelForCausalLM.from_pretrained(MODEL)


def train(model, budget, steps=6, most_words=100, **options):
    if budget:
        tightfit.apply(model, budget)  # The only new line.

    hf.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(
                folder,
                max_steps=steps,
                per_device_train_batch_size=4,
                gradient_accumulation_steps=2,
                learning_rate=1e-3,
                logging_steps=1,
                use_cpu=not hf.utils.is_torch_cuda_available(),
                **options,
            ),
            train_dataset=datasets.Dataset.from_dict({"text": passages(8 * steps, most_words)}),
            processing_class=hf.AutoTokenizer.from_pretrained(MODEL),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
        )
        trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


if __name__ == "__main__":
    model = build()
    train(model, BUDGET)
    print(tightfit.report(model))
