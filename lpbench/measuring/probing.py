"""Worker tasks: answer what the parent cannot without importing torch."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

from ..basics.errors import InputError
from ..checking.edge_cases import EDGE_CASES
from ..checking.edge_check import check_edge_case
from ..variants.contract import check_tokens, require_positive
from ..workloads.cases import Case
from ..workloads.grids import Source
from ..workloads.specs import VariantSpec
from .devices import describe_environment, find_devices
from .messages import Device, Origins
from .workspace import Workspace


def devices(_: Workspace) -> tuple[Device, ...]:
    return find_devices()


def environment(_: Workspace, found: tuple[Device, ...]) -> dict[str, Any]:
    return describe_environment(found)


def origins(workspace: Workspace) -> Origins:
    return workspace.loader.origins()


def load(workspace: Workspace, spec: VariantSpec) -> None:
    """Raises `InputError` if the variant is not there or its options do not fit it."""
    workspace.variant(spec)
    for name, value in spec.options.items() if spec.is_built_in else ():
        try:
            require_positive(name, value)
        except ValueError as error:
            raise InputError(f"variant {spec.name!r}: {error}") from None


def describe_source(_: Workspace, source: Source, scratch: str) -> Case:
    """A model is run once here, and the workers read what it left in `scratch`."""
    from ..workloads.captures import describe_capture  # only real inputs need safetensors
    from ..workloads.models import capture_model

    if source.capture:
        return describe_capture(Path(source.capture))
    return capture_model(source.model, Path(source.text), Path(scratch))


def edge_cases(_: Workspace) -> dict[str, bool]:
    """Each one's name, and whether it is about validating input."""
    return {name: edge.validation for name, edge in EDGE_CASES.items()}


def check_edge(workspace: Workspace, spec: VariantSpec, name: str, dtype: str, device: str) -> None:
    variant, edge = workspace.variant(spec), EDGE_CASES[name]
    if spec.is_built_in and edge.validation:  # as `prompt_logprobs` calls it
        function = variant.function

        def validated(hidden: Any, head: Any, token_ids: Any, k: int, **options: Any) -> Any:
            check_tokens(token_ids, head.vocab)
            return function(hidden, head, token_ids, k, **options)

        variant = dataclasses.replace(variant, function=validated)
    check_edge_case(variant, edge, dtype, device, partial(workspace.run, device=device))
