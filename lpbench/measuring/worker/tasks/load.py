"""Load a variant, to refuse a wrong name or option before anything is measured."""

from ....basics.errors import InputError
from ....variants.contract import require_positive
from ....workloads.specs import VariantSpec
from ..workspace import Workspace


def load(workspace: Workspace, spec: VariantSpec) -> None:
    workspace.variant(spec)
    for name, value in spec.options.items() if spec.is_built_in else ():
        try:
            require_positive(name, value)
        except ValueError as error:
            raise InputError(f"variant {spec.name!r}: {error}") from None
