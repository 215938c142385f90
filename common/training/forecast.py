"""Telling the user, after a run's first steps, how long it will take."""

from statistics import median

from common.core.console import notice
from common.settings.config import Config
from common.settings.defaults import EffortSettings

FEWEST_STEPS, MOST_STEPS, ENOUGH_SECONDS = 3, 20, 10.0
LONG_MINUTES = 30


class Forecast:
    def __init__(self, steps: int, config: Config) -> None:
        self.steps = steps
        is_chosen = not {"steps", "epochs"} & config.model_fields_set and config.preset != "paper"
        has_effort = isinstance(config, EffortSettings) and config.effort != "quick"
        self.could_be_quicker = is_chosen and has_effort
        self._seconds: list[float] | None = []

    def count(self, step: int, seconds: float) -> None:
        """Note a step's time, and speak once when there are enough."""
        if (times := self._seconds) is None:
            return
        times.append(seconds)
        has_waited = len(times) >= FEWEST_STEPS and sum(times) > ENOUGH_SECONDS
        if (has_waited or len(times) == MOST_STEPS) and step < self.steps:
            self._seconds, minutes = None, median(times) * (self.steps - step) / 60
            message = f"At this pace the other {self.steps - step:,} steps take {_worded(minutes)}."
            if minutes > LONG_MINUTES and self.could_be_quicker:
                message += " For a result in minutes, give --effort quick and another --output."
            notice(message)


def _worded(minutes: float) -> str:
    if minutes < 1.5:
        return "a minute or less"
    return f"about {minutes:.0f} minutes" if minutes < 100 else f"about {minutes / 60:,.0f} hours"
