"""Name the edge cases."""

from ....checking.edge_cases import EDGE_CASES
from ..workspace import Workspace


def list_edges(_: Workspace) -> dict[str, bool]:
    """Each one's name, and whether it is about validating input."""
    return {name: edge.validation for name, edge in EDGE_CASES.items()}
