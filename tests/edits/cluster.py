"""Running a plan's command on CPU processes, which stand in for its GPUs and nodes.

The launchers' own parsers read the command. The processes are forked from one that has imported the
libraries, since each would take longer over that than over training.
"""

import json
import multiprocessing
import os
import runpy
import socket
import sys
from pathlib import Path

import torch

_LIBRARIES = """
    lightning.pytorch pytorch_lightning transformers.trainer peft
    transformers.models.llama.modeling_llama accelerate.commands.launch torch._inductor.compile_fx
    torch.distributed.run bitsandbytes torch.export._trace deepspeed trl.trainer.sft_trainer
    transformers.models.mixtral.modeling_mixtral torch.distributed.tensor.experimental
"""
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(_LIBRARIES.split())
_MOST_S = 240


def train(command, arguments, gpus):
    """The result that each process reported. Lightning starts `gpus` of them by itself."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = dict(os.environ, JOB_SIZE="small")
    each = Path.cwd(), environment, command, arguments, gpus, port
    processes = [_PROCESSES.Process(target=_run, args=(rank, *each)) for rank in range(gpus)]
    for process in processes:
        process.start()
    try:
        waiting = {process.sentinel: process for process in processes}
        while waiting:
            ended = multiprocessing.connection.wait(waiting, _MOST_S)
            assert ended, "The processes hang."
            for process in map(waiting.pop, ended):
                process.join()
                logs = (path.read_text()[-4000:] for path in Path().glob("log-*.txt"))
                assert process.exitcode == 0, "\n".join(logs)
    finally:
        for process in processes:
            process.kill()
    return [json.loads(Path(f"result-{rank}.json").read_text()) for rank in range(gpus)]


def _run(rank, folder, environment, command, arguments, gpus, port):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with Path(f"log-{rank}.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    per_node, nodes, variables = _launched(command, gpus)
    assert per_node * nodes == gpus
    os.environ.update(variables)
    if gpus > 1 or command[0] != "python":
        ranks = {"RANK": rank, "LOCAL_RANK": rank % per_node, "GROUP_RANK": rank // per_node}
        ranks |= {"WORLD_SIZE": gpus, "LOCAL_WORLD_SIZE": per_node, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in ranks.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_RUN_ID="test")
    from edits import stand_ins

    stand_ins.install()
    sys.path.insert(0, str(folder))
    sys.argv = [command[-1], *arguments]
    runpy.run_path(command[-1], run_name="__main__")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def _launched(command, gpus):
    """The processes of a node, the nodes, and the variables that the launcher sets."""
    known = {"$NODE_RANK": "0", "$MASTER_ADDR": "127.0.0.1"}
    command = [known.get(word, word) for word in command]
    if command[0] == "python":
        return gpus, 1, {}
    if command[0] == "torchrun":
        from torch.distributed.run import parse_args

        given = parse_args(command[1:])
        return int(given.nproc_per_node), int(given.nnodes.partition(":")[0]), {}
    from accelerate.commands import launch

    launched = []
    launch.deepspeed_launcher = lambda a: launched.extend(
        [a, launch.prepare_deepspeed_cmd_env(a)[1]]
    )
    launch.multi_gpu_launcher = lambda a: launched.extend([a, launch.prepare_multi_gpu_env(a)])
    launch.simple_launcher = lambda a: launched.extend([a, {}])
    launch.launch_command(launch.launch_command_parser().parse_args(command[2:]))
    given, variables = launched
    return given.num_processes // given.num_machines, given.num_machines, variables
