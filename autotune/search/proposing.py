"""The base of our own Optuna samplers."""

from abc import abstractmethod
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from autotune.problem import Config, Value
from autotune.search.history import History
from autotune.search.space import Space


class ConfigSampler(BaseSampler):
    """Chooses a whole config as a trial begins, always one that is feasible and new. It stops the study at the end."""

    def __init__(self, space: Space, history: History) -> None:
        self._space, self._history = space, history
        self._parameters: dict[str, Value] = {}

    @abstractmethod
    def propose(self) -> Config | None:
        """None when the space is used up."""

    def buckets_worth_timing(self, config: Config) -> list[int]:
        """For the config that it has just proposed."""
        return self._history.buckets_for(config)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        if "fixed_params" in trial.system_attrs:  # it was enqueued
            return
        if (config := self.propose()) is None:
            study.stop()
        else:
            self._parameters = self._space.parameters(config)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any) -> Any:
        return self._parameters[param_name]
