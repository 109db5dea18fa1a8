"""A loop of accelerate's, and then distilgpt2 fine-tuned by `Trainer`. It knows nothing of allhands."""

import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import regression

MODEL = "distilbert/distilgpt2"

accelerator = Accelerator(cpu=True)
model, losses = regression.model(), []
model, optimizer, batches = accelerator.prepare(model, regression.optimizer(model), regression.batches())
for inputs, targets in batches:
    optimizer.zero_grad()
    accelerator.backward(loss := torch.nn.functional.mse_loss(model(inputs), targets))
    optimizer.step()
    losses.append(accelerator.gather_for_metrics(loss.detach()[None]).mean().item())
assert gather_object([accelerator.process_index]) == [0, 1]
regression.report("accelerate", losses)

set_seed(0)
with accelerator.main_process_first():
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
texts = [f"Rank {n} of the cluster adds its {n + 3} gradients to those of all the other ranks." for n in range(16)]
examples = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
with tempfile.TemporaryDirectory() as directory:
    arguments = TrainingArguments(
        directory,
        use_cpu=True,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=examples)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    regression.report("Trainer", [*losses, trainer.evaluate(examples[:4])["eval_loss"]])
