"""The writer for a script that uses torch alone, or DeepSpeed's engine."""

from optracker.analysis.edits import deepspeed, launch, loop, model, offload
from optracker.analysis.edits.change import FSDP1_NAMES, NEEDS_GPU, Change
from optracker.analysis.edits.sheet import Code

_START = """\
if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group({})"""
_SAMPLER = """\
class EpochSampler(DistributedSampler):
    def __iter__(self):
        self.epoch += 1  # so that each epoch has another order
        return super().__iter__()"""


def write_plain(change: Change) -> None:
    sheet, new = change.sheet, change.new
    is_launched = bool(change.sharder or "ddp" in change.sites or change.job.gpus > 1)
    starts = (new.gpus > 1 or change.starts_sharding) and not is_launched
    offloads = change.job.offload == "none" != new.offload and change.sharder != "deepspeed"
    has_own_start = starts and "process_group" in change.sites
    if is_launched or starts:
        launch.torchrun(change)
    if has_own_start:
        sheet.advise(
            "The script has code of its own for several GPUs, which this trace did not run. "
            f"Plan again with optracker.gpus={new.gpus} before the script's name."
        )
    elif starts:
        backends = f'"{offload.BACKENDS}"' if offloads else ""
        sheet.define("script", "import os", "import torch", _START.format(backends))
        saving = sheet.mention("save", ", as at")
        sheet.advise(
            f"Every process runs the whole script. Let only rank 0 write files{saving}. "
            'Move tensors to "cuda", not to GPU 0.'
        )
    elif offloads and change.clips:
        sheet.advise(f'Pass "{offload.BACKENDS}" to init_process_group, or clipping fails.')
    if change.starts_spreading and not has_own_start:
        _split_data(change)
    elif change.splits_layers or change.differs("context_parallel"):
        _advise_on_sampler(change)
    if not change.trace.tells_devices:
        sheet.advise("Move the model and each batch to the GPU.")
    shards = change.starts_sharding and not has_own_start
    replicates = starts and not (shards or has_own_start)
    loop.write_loop(change, replicates)
    model.set_optimizer(change)
    _set_precision(change)
    _change_own_sharding(change)
    if shards:
        _shard(change, is_launched)
    else:
        lines = [*model.model_lines(change), *(_replicate(change) if replicates else ())]
        inner = ".module" if "ddp" in change.sites else ""
        model.add_function(change, lines, "the training loop", inner=inner)


def _replicate(change: Change) -> list[str]:
    if "calls_parts" in change.arguments:
        change.sheet.advise(
            "Wrap each trained model in DistributedDataParallel, and call only the wrapper. It "
            "syncs no gradient of another method than forward, or of a part that you call yourself."
        )
        return []
    if copying := change.sheet.mention("copy", "After apply_plan, copy the state_dict. See"):
        change.sheet.advise(f"{copying}, since the model itself can no longer be copied.")
    change.sheet.define("model", "from torch.distributed._composable.replicate import replicate")
    unused = ", find_unused_parameters=True" if change.leaves_weights_unused else ""
    return [f"replicate(model{unused})  # DDP, without a wrapper"]


def _shard(change: Change, has_ddp: bool) -> None:
    if has_ddp:
        words = f"remove the call of {change.names.get('ddp', 'DDP')}, and keep its model"
        change.sheet.edit("ddp", words, elsewhere=words)
        change.sheet.advise("The model then has no .module and no no_sync().")
    change.sheet.advise(
        "state_dict() now holds one process's shards, so saving it loses the rest"
        f"{change.sheet.mention('save', ', as at')}. Gather it on all processes first, with "
        "torch.distributed.checkpoint.state_dict. A list of weights made earlier is stale."
    )
    lines = model.model_lines(
        change, model.new_mesh(change, "next(model.parameters()).device.type")
    )
    model.add_function(change, lines, "the training loop", {"optimizer": "updater"})


def _set_precision(change: Change) -> None:
    sheet, precision = change.sheet, change.new.precision
    if not change.differs("precision") or change.sharder == "deepspeed":
        return
    if change.untested_precision or "backward" not in change.sites:
        scaler = ", with a GradScaler" if precision == "16-mixed" else ""
        sheet.advise(f"Run forward and the loss in {precision}{scaler}.")
        return
    sheet.define("forward", "import torch")
    device_type = f"next({change.names['wrapped_model']}.parameters()).device.type"
    context = f"torch.autocast({device_type}, torch.bfloat16)"
    loop.enclose(change, sheet.line_of("backward") - 1, context)


def _split_data(change: Change) -> None:
    sheet, sampler = change.sheet, change.arguments.get("sampler")
    if sampler == "DistributedSampler" or "training_data" in change.arguments:
        _advise_on_sampler(change)
        return
    if sampler not in ("RandomSampler", "SequentialSampler"):
        sheet.advise(loop.SPLIT_THE_DATA)
        _advise_on_sampler(change)
        return
    if "makes_others" in change.arguments or "dataset" not in change.names:
        sheet.advise(
            f"Give the training loader{sheet.mention('loader', ' of')}, and no other, a "
            "DistributedSampler in place of shuffle. Call its set_epoch before each epoch."
        )
        _advise_on_sampler(change)
        return
    sheet.define("loader", "from torch.utils.data import DistributedSampler", _SAMPLER)
    given, shuffles = change.names["dataset"], sampler == "RandomSampler"
    if (size := change.new.gpus // change.new.ranks) > 1:  # so many GPUs take the same batch
        sheet.define("loader", "import torch")
        given += f", {change.new.ranks}, torch.distributed.get_rank() // {size}"
    made = Code(f"EpochSampler({given}, shuffle={shuffles})")
    sheet.argument("loader", "DataLoader", "sampler", made, None)
    sheet.argument("loader", "DataLoader", "shuffle", False, shuffles)


def _advise_on_sampler(change: Change) -> None:
    if (size := change.new.gpus // change.new.ranks) > 1:
        change.sheet.advise(
            f"Each {size} processes take the same batch. Split the data into {change.new.ranks} "
            f"parts, and give a process the part get_rank() // {size}."
        )


def _change_own_sharding(change: Change) -> None:
    sheet = change.sheet
    if change.sharder == "deepspeed":
        deepspeed.set_stage(change)
        deepspeed.set_offload(change)
        deepspeed.set_optimizer(change)
        deepspeed.set_counts(change, owns_accumulation=True)
    elif change.sharder == "fsdp2":
        loop.set_own_fsdp2(change)
    elif change.sharder == "fsdp1" and change.differs("strategy"):
        names = (FSDP1_NAMES.get(each) for each in change.values("strategy"))
        new, old = (Code(f"ShardingStrategy.{name}") for name in names)
        sheet.define("strategy", "from torch.distributed.fsdp import ShardingStrategy")
        sheet.argument("strategy", "FSDP", "sharding_strategy", new, old)
    if change.sharder == "fsdp1" and change.differs("offload"):
        sheet.define("strategy", "from torch.distributed.fsdp import CPUOffload")
        made = Code(f"CPUOffload(offload_params={change.new.offload != 'none'})")
        sheet.argument("strategy", "FSDP", "cpu_offload", made, untested=NEEDS_GPU)
    if change.sharder in ("fsdp1", "fsdp2") and change.differs("gpus"):
        sheet.advise(f"A device mesh that the script makes must hold {change.new.gpus} GPUs.")
