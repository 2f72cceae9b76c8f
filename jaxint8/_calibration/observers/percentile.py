"""The percentile observer, whose range clips a fixed share of the values."""

from jaxint8._calibration.observers.from_histogram import FromHistogram


class Percentile(FromHistogram):
    """Chooses the range between the percentiles `100 - percentile` and `percentile`."""

    def __init__(self, percentile: float = 99.99) -> None:
        if not 50 < percentile <= 100:
            raise ValueError(f"percentile must be above 50 and at most 100, but is {percentile}.")
        super().__init__()
        self.percentile = percentile

    def _choose(self, low: float, high: float) -> tuple[float, float]:
        fraction = self.percentile / 100
        return self._histogram.quantile(1 - fraction), self._histogram.quantile(fraction)
