"""Runs the probed model on the calibration batches, and fills in the `Findings`."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

from jaxint8._calibration.calibration import checked_range
from jaxint8._calibration.collector import Collector
from jaxint8._calibration.fed import Fed
from jaxint8._calibration.findings import Findings, Workload
from jaxint8._calibration.hard_batches import HardBatches
from jaxint8._calibration.observers.protocol import Observer
from jaxint8._calibration.reader import Reader
from jaxint8._calibration.sample import BatchSample, Partition, load_of
from jaxint8._models.host import Host
from jaxint8._running.batches import Batch
from jaxint8._running.probe import Probed, Probing


def _count_work(workload: Workload, batch: Batch, probed: Probed) -> int:
    """Adds one batch to the workload, and returns its multiply-adds."""
    workload.batches += 1
    workload.examples += batch.examples()
    workload.other_multiply_adds += probed.other_multiply_adds
    total = probed.other_multiply_adds
    for spec, _, rows, steps, inputs, window, *_ in probed.calls:
        if not inputs:  # An embedding look-up has no input rows.
            workload.rows.setdefault(spec.name, 0)
            workload.call_shapes.setdefault(spec.name, (0, 1))
            continue
        workload.rows[spec.name] = workload.rows.get(spec.name, 0) + rows * steps
        workload.call_shapes[spec.name] = (rows, steps)
        if (
            window and spec.filters
        ):  # Files hold no negative counts, and a crop runs as padding does.
            workload.windows[spec.name] = [spec.filters.groups, *map(abs, window.encoded())]
        total += rows * steps * sum(depth * columns for depth, columns in spec.shapes)
    return total


def _feed_the_sample(
    collector: Collector, reader: Reader, split: Partition, hard: HardBatches
) -> None:
    # If no example can be held out, rows are, so that remedies are still chosen on unseen rows.
    fit = Fed.fit if split.held_out else Fed.hold_out_the_last_rows
    parts = (split.fitted, fit), (split.unmeasured, fit), (split.held_out, Fed.hold_out)
    for entries, update in parts:
        for entry in entries:
            collector.feed(update, inputs := reader.read(entry.batch))
            hard.offer(entry, inputs, is_measured=entries is not split.unmeasured)
            del inputs


def outline(probing: Probing, batches: Iterable[Batch], workload: Workload) -> None:
    for index, batch in enumerate(batches):
        if batch.has_values:
            raise ValueError(
                f"The batch at index {index} holds values, but the first holds only shapes. Pass "
                "real batches alone, to have the error measured."
            )
        _count_work(workload, batch, probing.outline(index, batch))


def measure(
    host: Host,
    probing: Probing,
    batches: Iterable[Batch],
    observer: Observer,
    found: Findings,
    keeps_histograms: bool,
) -> None:
    reader, collector, sample = Reader(host, probing), Collector(), BatchSample()
    hard, ran = HardBatches(host, probing.survey), collections.defaultdict[Any, bool](bool)
    observers: dict[str, Observer] = {}
    for index, batch in enumerate(batches):
        probed = reader.run(index, batch)
        reader.check_finite(index, batch, probed)
        multiply_adds, inputs = _count_work(found.workload, batch, probed), reader.inputs(probed)
        for site, has_run in probed.ran.items():
            ran[site] |= has_run
        collector.feed(Fed.see, inputs)
        if keeps_histograms:
            collector.feed(Fed.count, inputs)
        for name, fed in inputs.items():
            if name not in observers:
                observers[name] = copy.deepcopy(observer)
            observers[name].update(fed.values)
        if any(call.rows * call.steps for call in probed.calls):
            for left in sample.offer(batch, load_of(batch, probed, multiply_adds)):
                own_inputs = inputs if left.batch is batch else reader.read(left.batch)
                collector.feed(Fed.fit, own_inputs)
                hard.offer(left, own_inputs, is_measured=False)
                del own_inputs
            if batch in sample:
                reader.keep(batch, inputs)
        del probed, inputs  # Otherwise two batches' inputs would be held at once.
    if not sample:
        return

    split = sample.split(reader.cut, len(found.workload.rows))
    _feed_the_sample(collector, reader, split, hard)
    found.ranges = {
        name: checked_range(f"The observer's range for {name!r}", own.range())
        for name, own in observers.items()
    }
    statistics = collector.finished()
    found.statistics = {name: statistics[name] for name in found.ranges}
    found.sample = [own.batch for own in (*split.held_out, *split.fitted, *hard.unmeasured())]
    found.held_out = len(split.held_out)
    found.workload.partly_run = sorted({name for (name, _), has_run in ran.items() if not has_run})
