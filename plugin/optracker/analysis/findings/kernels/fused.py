"""The finding of a model of transformers that Liger's kernels would speed up or shrink."""

from collections.abc import Iterator

from optracker.analysis.findings.kernels.settings import liger_cure
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.findings.memory import huge_temporary
from optracker.prediction.fix import Fix


@finding
def fused_kernels(job: Job) -> Iterator[Lead]:
    """Where the logits are a finding, that one gives this advice."""
    cure = liger_cure(job)
    if cure and all(lead.cure != cure for lead in huge_temporary(job)):
        cause = (
            "The loss, the norms and the gates run as many kernels, which keep much for backward."
        )
        yield Lead("fused_kernels", cause, cure, Fix({"fused_kernels": True}))
