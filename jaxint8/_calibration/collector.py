"""Feeds the rows of each input to its statistics, once for inputs that are the same tensor."""

import collections
import copy
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from jaxint8._calibration.statistics import InputStatistics

Inputs = Mapping[str, np.ndarray]


class Collector:
    def __init__(self) -> None:
        self.statistics: dict[str, InputStatistics] = {}

    def feed(self, update: Callable[[InputStatistics, np.ndarray], None], inputs: Inputs) -> None:
        """Inputs share their statistics until they are fed different rows."""
        groups = collections.defaultdict(list)
        for name, rows in inputs.items():
            contents = rows.shape, zlib.crc32(np.ascontiguousarray(rows).data)
            groups[self.statistics.get(name), contents].append(name)
        holders = collections.Counter(self.statistics.values())
        for (held, _), names in groups.items():
            if held is None:
                own = InputStatistics.empty(inputs[names[0]].shape[1])
            else:
                own = held if holders[held] == len(names) else copy.deepcopy(held)
            self.statistics |= dict.fromkeys(names, own)
        for name, *_ in groups.values():
            update(self.statistics[name], inputs[name])
