"""Every what-if's feature, in the order in which their passes run.

What differs least between predictions comes first, so that its graphs are shared.
"""

from collections.abc import Iterator

from optracker.prediction.data import DataWait
from optracker.prediction.feature import Feature, Move
from optracker.prediction.passes.accumulation import Accumulation
from optracker.prediction.passes.attention import AttentionBackend
from optracker.prediction.passes.batch_size import BatchSize
from optracker.prediction.passes.channels_last import ChannelsLast
from optracker.prediction.passes.checkpointing import Checkpointing
from optracker.prediction.passes.compiler.compile import Compile
from optracker.prediction.passes.fp8 import Fp8
from optracker.prediction.passes.fused.kernels import FusedKernels
from optracker.prediction.passes.native import TorchVersion
from optracker.prediction.passes.offload import Offload
from optracker.prediction.passes.optimizer import OptimizerStyle
from optracker.prediction.passes.parallel.context import ContextParallel
from optracker.prediction.passes.parallel.experts import ExpertParallel
from optracker.prediction.passes.parallel.layout import Gpus, Nodes, Strategy
from optracker.prediction.passes.parallel.stages import PipelineParallel
from optracker.prediction.passes.parallel.tensor_parallel import SequenceParallel, TensorParallel
from optracker.prediction.passes.precision import Precision, Tf32
from optracker.prediction.passes.quantize import Quantize
from optracker.prediction.passes.sequence_length import SequenceLength
from optracker.prediction.result import Prediction
from optracker.trace import Trace

FEATURES: dict[str, Feature] = {
    feature.name: feature
    for feature in (
        TorchVersion(),
        ChannelsLast(),
        Precision(),
        Tf32(),
        Quantize(),
        SequenceLength(),
        BatchSize(),
        ContextParallel(),
        ExpertParallel(),
        TensorParallel(),
        SequenceParallel(),
        Fp8(),
        AttentionBackend(),
        FusedKernels(),
        Checkpointing(),
        Compile(),
        OptimizerStyle(),
        Gpus(),
        Nodes(),
        Strategy(),
        Offload(),
        Accumulation(),
        PipelineParallel(),
        DataWait(),
    )
}


def moves_for(trace: Trace, step: Prediction) -> Iterator[tuple[Feature, Move]]:
    """The single changes that could be made to a predicted step."""
    for feature in FEATURES.values():
        yield from ((feature, move) for move in feature.moves if feature.applies(move, trace, step))
