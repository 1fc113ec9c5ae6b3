"""Tell which of the repository's files have been loaded."""

from ...protocol import Origins
from ..workspace import Workspace


def origins(workspace: Workspace) -> Origins:
    return workspace.sources.origins()
