"""The training script that the configs describe. A dry run takes it as it takes a user's."""

from typing import Any

from optracker.dryrun.shims.loaders import check_batch_size
from optracker.integrations.hydra.workload import Workload


def run_configured(workload: Workload, stage: str) -> None:
    for section in (workload.model, workload.data):
        check_batch_size(section.get("batch_size"))  # before a batch of it is loaded
    module = workload.make_module()
    data = workload.make_data(module)
    if stage == "train":
        workload.make_trainer(module).fit(module, data)
        return
    trainer = workload.make_trainer(module, inference_mode=False)  # it hides nested calls
    trainer.predict(module, _training_batches(module, data), return_predictions=False)


def _training_batches(module: Any, data: Any) -> Any:
    source = module if data is None else data
    if not hasattr(source, "train_dataloader"):
        return source
    source.prepare_data()
    if data is not None:  # the Trainer sets a module up
        source.setup("fit")
    return source.train_dataloader()
