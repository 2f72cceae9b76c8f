"""Rules that override the options for some layers."""

import dataclasses
import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

from jaxint8._layers.kind import LayerSpec, Path, path_name
from jaxint8._numerics.formats import format_named

MODES = ("auto", "static", "dynamic")


def check_activations(activations: Any) -> None:
    if activations not in MODES:
        raise ValueError(f"activations must be one of {MODES}, but is {activations!r}.")


@dataclasses.dataclass(frozen=True)
class Rule:
    """Options for the layers that match a pattern. The first rule that matches wins.

    Attributes:
        pattern: A glob over a layer's path or that of a module around it, such as "decoder/*".
            A weight outside any module is matched by its path in the pytree.
            End it in ":input" or ":hidden" for one product of a recurrent layer.
        skip: Whether to keep the matching layers in float.
        weights: The weight format, as in `quantize`. None keeps the setting of the call.
        activations: The kind of range, as in `quantize`. None keeps the setting of the call.
        remedies: Whether to fit remedies, as in `quantize`. None keeps the setting of the call.
    """

    pattern: str
    _: dataclasses.KW_ONLY
    skip: bool = False
    weights: str | None = None
    activations: str | None = None
    remedies: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            raise TypeError(f"A rule's pattern must be a string, but is {self.pattern!r}.")
        if self.weights is not None:
            format_named(self.weights)
        if self.activations is not None:
            check_activations(self.activations)


def matches(rule: Rule, path: Path, input_name: str | None) -> bool:
    names = [path_name(path), *("/".join(path[:depth]) for depth in range(1, len(path)))]
    if input_name and rule.pattern.endswith(f":{input_name}"):
        names = [f"{name}:{input_name}" for name in names]
    return any(name == rule.pattern or fnmatch.fnmatchcase(name, rule.pattern) for name in names)


def matches_product(rule: Rule, spec: LayerSpec, number: int) -> bool:
    return any(matches(rule, path, spec.kind.inputs[number]) for path in spec.paths(number))


def rule_for(rules: Sequence[Rule], spec: LayerSpec, number: int) -> Rule | None:
    return next((rule for rule in rules if matches_product(rule, spec, number)), None)


def as_rules(rules: Any) -> list[Rule]:
    listed = list(rules) if isinstance(rules, Iterable) else [] if rules is None else [rules]
    if not all(isinstance(rule, Rule) for rule in listed):
        raise TypeError(f"rules must be a list of jaxint8.Rule, but is {rules!r}.")
    return listed


def check_all_match(rules: Sequence[Rule], targets: Sequence[tuple[Path, str | None]]) -> None:
    for rule in rules:
        if not any(matches(rule, *target) for target in targets):
            paths = ", ".join(dict.fromkeys(path_name(path) for path, _ in targets))
            raise ValueError(
                f"The rule {rule.pattern!r} matches no layer. The layers are: {paths}."
            )
