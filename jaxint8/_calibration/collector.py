"""Feeds the rows of each input to its statistics, once for inputs that are the same tensor."""

import collections
import copy
from collections.abc import Callable, Mapping

from jaxint8._calibration.fed import Fed
from jaxint8._calibration.statistics import InputStatistics
from jaxint8._runtime.workers import in_parallel

Inputs = Mapping[str, Fed]


class Collector:
    def __init__(self) -> None:
        self.statistics: dict[str, InputStatistics] = {}

    def feed(self, update: Callable[[Fed, InputStatistics], None], inputs: Inputs) -> None:
        """Updates each input's statistics. Inputs share theirs until they get different rows."""
        groups = collections.defaultdict(list)
        for name, fed in inputs.items():
            groups[self.statistics.get(name), fed.contents].append(name)
        holders = collections.Counter(self.statistics.values())
        for (held, _), names in groups.items():
            if held is None:
                own = InputStatistics.empty(inputs[names[0]].geometry)
            else:
                own = held if holders[held] == len(names) else copy.deepcopy(held)
            self.statistics |= dict.fromkeys(names, own)
        distinct = [(inputs[name], self.statistics[name]) for name, *_ in groups.values()]
        in_parallel(lambda pair: update(*pair), distinct, sum(f.values.size for f, _ in distinct))

    def finished(self) -> dict[str, InputStatistics]:
        distinct = list(dict.fromkeys(self.statistics.values()))
        in_parallel(InputStatistics.finish, distinct, sum(s.fitted.scatter.size for s in distinct))
        return self.statistics
