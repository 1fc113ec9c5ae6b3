"""Put a variant through one edge case."""

import dataclasses
from functools import partial
from typing import Any

from ....basics.devices import Device
from ....checking.edge_cases import EDGE_CASES
from ....checking.edge_check import check_edge_case
from ....variants.contract import check_tokens
from ....workloads.specs import VariantSpec
from ..workspace import Workspace


def check_edge(
    workspace: Workspace, spec: VariantSpec, name: str, dtype: str, device: Device
) -> None:
    variant, edge = workspace.variant(spec), EDGE_CASES[name]
    if spec.is_built_in and edge.validation:  # as `prompt_logprobs` calls it
        function = variant.function

        def validated(hidden: Any, head: Any, token_ids: Any, k: int, **options: Any) -> Any:
            check_tokens(token_ids, head.vocab)
            return function(hidden, head, token_ids, k, **options)

        variant = dataclasses.replace(variant, function=validated)
    check_edge_case(variant, edge, dtype, device, partial(workspace.run, device=device))
