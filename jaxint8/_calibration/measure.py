"""Takes the batches through the probe, and fills in the findings."""

import copy
from collections.abc import Iterable

from jaxint8._calibration.calibration import checked_range
from jaxint8._calibration.collector import Collector
from jaxint8._calibration.fed import Fed
from jaxint8._calibration.findings import Findings, Workload
from jaxint8._calibration.observers.protocol import Observer
from jaxint8._calibration.reader import Reader
from jaxint8._calibration.sample import BatchSample, Split, load_of
from jaxint8._models.host import Host
from jaxint8._running.batches import Batch
from jaxint8._running.probe import Probed, Probing


def _count_work(workload: Workload, batch: Batch, probed: Probed) -> int:
    """Adds one batch to the workload, and returns its multiply-adds."""
    workload.batches += 1
    workload.examples += batch.examples()
    workload.other_multiply_adds += probed.other_multiply_adds
    total = probed.other_multiply_adds
    for spec, _, rows, steps, inputs, _ in probed.calls:
        if not inputs:  # A look-up.
            workload.rows.setdefault(spec.name, 0)
            workload.call_shapes.setdefault(spec.name, (0, 1))
            continue
        workload.rows[spec.name] = workload.rows.get(spec.name, 0) + rows * steps
        workload.call_shapes[spec.name] = (rows, steps)
        total += rows * steps * sum(depth * columns for depth, columns in spec.shapes)
    return total


def _feed_the_sample(collector: Collector, reader: Reader, split: Split) -> None:
    # Where no example can be held out, remedies are still chosen on rows of their own.
    fit = Fed.fit if split.held_out else Fed.hold_out_the_last_rows
    for batch in (*split.fitted, *split.unmeasured):
        collector.feed(fit, reader.read(batch))
    for batch in split.held_out:
        collector.feed(Fed.hold_out, reader.read(batch))
    for name in reader.following_loudness([*split.held_out, *split.fitted][0]):
        collector.statistics[name].follows_loudness = True


def outline(probing: Probing, batches: Iterable[Batch], workload: Workload) -> None:
    for index, batch in enumerate(batches):
        if batch.has_values:
            raise ValueError(
                f"The batch at index {index} holds values, but the first holds only shapes. Pass "
                "real batches alone, to have the error measured."
            )
        _count_work(workload, batch, probing.outline(index, batch))


def measure(
    host: Host, probing: Probing, batches: Iterable[Batch], observer: Observer, found: Findings
) -> None:
    reader, collector, sample = Reader(host, probing), Collector(), BatchSample()
    observers: dict[str, Observer] = {}
    for index, batch in enumerate(batches):
        probed = probing.run(index, batch)
        reader.check_finite(index, batch, probed)
        multiply_adds, inputs = _count_work(found.workload, batch, probed), reader.inputs(probed)
        collector.feed(Fed.see, inputs)
        for name, fed in inputs.items():
            if name not in observers:
                observers[name] = copy.deepcopy(observer)
            observers[name].update(fed.values)
        if any(call.rows * call.steps for call in probed.calls):
            for left in sample.offer(batch, load_of(batch, probed, multiply_adds)):
                collector.feed(Fed.fit, inputs if left is batch else reader.read(left))
        del probed, inputs  # Or two batches' inputs would be held at once.
    if not sample:
        return

    split = sample.split(reader.cut)
    _feed_the_sample(collector, reader, split)
    found.ranges = {
        name: checked_range(f"The observer's range for {name!r}", own.range())
        for name, own in observers.items()
    }
    found.statistics = {name: collector.statistics[name] for name in found.ranges}
    found.sample, found.held_out = split.held_out + split.fitted, len(split.held_out)
