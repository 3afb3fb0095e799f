import os

from common import ADAM, DEVICE, make_model, make_samples, report
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

folder = f"saved-{os.environ.get('RANK')}"
make_model().save_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=16,
    num_train_epochs=2,
    learning_rate=ADAM["lr"],
    adam_epsilon=ADAM["eps"],
    max_grad_norm=0.5,
    use_cpu=DEVICE == "cpu",
)
trainer = Trainer(model, arguments, train_dataset=make_samples())
trainer.train()
report(trainer.model, trainer.state.global_step)
