"""Check one more call, in a worker that has been timing them."""

from functools import partial

from ....operations.verifying import Digest, digest
from ...protocol import Job
from ..workspace import Workspace


def check_again(workspace: Workspace, job: Job, known: Digest) -> bool:
    """Whether it took the oracle, since the output was not the `known` one bit for bit."""
    trial = workspace.trial(job)
    results = trial.results(partial(workspace.run, job.device))
    if differs := digest(results) != known:
        trial.judge(results, workspace.oracle(job))
    return differs
