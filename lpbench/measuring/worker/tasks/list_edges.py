"""Name the edge cases."""

from ....operations import operation_named
from ..workspace import Workspace


def list_edges(_: Workspace, operation: str) -> dict[str, bool]:
    """Each one's name, and whether it is about validating input."""
    return {name: edge.validation for name, edge in operation_named(operation).edge_cases.items()}
