"""Writes the warnings and caveats that the user must see about a quantization."""

from collections.abc import Iterator, Sequence

from jaxint8._calibration.findings import Findings, input_names
from jaxint8._fusion.summary import Summary
from jaxint8._guard.judge import Judge
from jaxint8._models.host import Host
from jaxint8._models.record import Record
from jaxint8._models.survey import Survey
from jaxint8._quantize.account import leftovers
from jaxint8._rounding.kept_in_float import LEAST_WORK
from jaxint8._rounding.plan import ProductPlan
from jaxint8._rounding.rules import Rule, matches, matches_product, rule_for

_MUCH_OF_THE_WORK = 1 / 3
UNMEASURED = (
    "The error was not measured, and nothing guards it: the batches were only shapes. Run "
    "jaxint8.compare on real data before you rely on this model."
)


def about_the_measurement(
    found: Findings, plans: Sequence[ProductPlan], judge: Judge
) -> Iterator[str]:
    if not found.sample or all(plan.form.mode == "float" for plan in plans):
        return
    if lack := judge.lack_of_data():
        yield lack
    if not found.held_out and any(plan.form.remedies for plan in plans):
        yield (
            "No examples were held out, so the error was measured on the data that the remedies "
            "were fitted to, and may be too low. Calibrate again, on several different batches."
        )


def about_rules(
    rules: Sequence[Rule], plans: Sequence[ProductPlan], host: Host, survey: Survey
) -> Iterator[str]:
    """Yields a warning for each rule that had no effect on any layer."""
    for rule in rules:
        obstacles = []
        for plan in plans:
            target = plan.spec, plan.site.number
            if not matches_product(rule, *target):
                continue
            wanted = (
                ["static", "dynamic"] if rule.activations in (None, "auto") else [rule.activations]
            )
            if (winner := rule_for(rules, *target)) and winner != rule:
                obstacles.append(f"'{plan.spec.name}' follows the earlier rule {winner.pattern!r}")
            elif rule.skip or (
                plan.form.mode in wanted and rule.weights in (None, plan.form.weights)
            ):
                break
            elif plan.form.mode in wanted:
                why = plan.note or plan.reason
                obstacles.append(f"'{plan.spec.name}' is in {plan.form.weights} ({why})")
            else:
                why = plan.reason or "an embedding table has no activations to quantize"
                obstacles.append(f"'{plan.spec.name}' is {plan.form.mode} ({why})")
        else:
            others = [row for at, row in leftovers(host, survey).items() if matches(rule, at, None)]
            if not (rule.skip and any(row.mode == "float" for row in others)):
                obstacles += [f"'{row.name}' is {row.mode} ({row.reason})" for row in others]
                obstacles.append("its layers were quantized earlier")
                yield f"The rule {rule.pattern!r} has no effect: {obstacles[0]}."


def about_ranges(found: Findings, plans: Sequence[ProductPlan], activations: str) -> Iterator[str]:
    """Yields a warning for ranges that the user chose and that nothing uses."""
    for plan in plans:
        edited = found.edited & set(input_names(plan.spec, plan.site.number))
        if edited and plan.forms[0].mode != "static" and not plan.skipped:
            why = plan.reason or "as its options ask"
            yield f"The range set for {min(edited)!r} is not used: it is {plan.form.mode} ({why})."
    observed = any(found.ranges[n] != s.extent() for n, s in found.statistics.items())
    asked = found.edited or any(plan.forms[0].mode == "static" for plan in plans)
    if activations == "auto" and observed and not asked:
        yield (
            "The observer's ranges are not used, since activations='auto' clips nothing. Pass "
            "activations='static', or a Rule that does."
        )


def about_speed(
    record: Record, found: Findings, plans: Sequence[ProductPlan], fusion: Summary, backend: str
) -> Iterator[str]:
    in_int8 = sum(row.multiply_adds or 0 for row in record.layers if row.mode != "float")
    # What the user's own rules keep in float is no surprise, and fused attention is fast.
    workload = found.workload
    in_float = max(
        workload.other_multiply_adds - fusion.attention_multiply_adds * workload.batches, 0
    )
    in_float += sum(p.multiply_adds - p.int8_multiply_adds for p in plans if not p.skipped)
    in_int8 -= (
        sum(p.multiply_adds - p.int8_multiply_adds for p in plans if p.float_slices)
        // workload.batches
    )
    share = in_float / max(in_float + in_int8 * workload.batches, 1)
    if share > _MUCH_OF_THE_WORK:
        yield (
            f"{share:.0%} of the model's multiply-adds stay in float, which limits the gain. "
            "jaxint8.report(qmodel) gives the reason for each layer."
        )
    elif backend == "xla":
        yield (
            "On a CPU, INT8 on the 'xla' backend may not be faster than float32. Time it with "
            "jaxint8.compare."
        )
    elif in_int8 < LEAST_WORK:
        yield "These layers and batches are so small that INT8 will not be faster than float32."
