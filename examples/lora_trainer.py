"""LoRA with Hugging Face's Trainer: dynamic padding, accumulation, clipping, autocast, a metric
that reads logits, and checkpoints to resume from."""

import tempfile

import peft
import transformers as hf
from texts import passages

import tightfit

MODEL = "distilbert/distilgpt2"
BUDGET = "700MiB"


def build():
    hf.set_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True)
    return peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(MODEL), config)


def accuracy(evaluation):
    predicted, labels = evaluation.predictions[:, :-1], evaluation.label_ids[:, 1:]
    return {"accuracy": (predicted == labels)[labels != -100].mean()}


def train(model, budget, steps=6, most_words=100, resume=None, **options):
    if budget:
        tightfit.apply(model, budget)  # The only new line. It may also come before the adapters.

    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        defaults = {"output_dir": folder, "bf16": True, "save_steps": steps // 2}
        trainer = hf.Trainer(
            model,
            hf.TrainingArguments(
                max_steps=steps,
                per_device_train_batch_size=4,
                per_device_eval_batch_size=1,
                gradient_accumulation_steps=2,
                max_grad_norm=1.0,
                learning_rate=1e-3,
                eval_strategy="steps",
                eval_steps=steps // 2,
                logging_steps=1,
                use_cpu=not hf.utils.is_torch_cuda_available(),
                **defaults | options,
            ),
            data_collator=hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=list(map(tokenizer, passages(8 * steps, most_words))),
            eval_dataset=list(map(tokenizer, passages(4, 20, seed=1))),
            compute_metrics=accuracy,
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        )
        trainer.train(resume)
    names = ("loss", "eval_loss", "eval_accuracy")
    return [log[name] for log in trainer.state.log_history for name in names if name in log]


if __name__ == "__main__":
    model = build()
    train(model, BUDGET)
    print(tightfit.report(model))
