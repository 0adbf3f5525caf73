"""Search spaces, and the TOML files that describe them."""

import itertools
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from optuna import Trial

from autotune.errors import InputError
from autotune.problem import Config, Problem, Value
from autotune.store.files import MAX_DEPTH, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def is_number(value: Value) -> TypeGuard[int | float]:
    return isinstance(value, int | float)


def _in_order(values: Iterable[Value]) -> tuple[Value, ...]:
    """None, then numbers, then strings."""
    return tuple(
        sorted(set(values), key=lambda value: (1, value) if is_number(value) else (2 * (value is not None), value))
    )


def _nearest(value: Value, values: tuple[Value, ...]) -> Value:
    """Among numbers, by their ratio more than by their difference."""

    def size(number: float) -> float:
        return math.copysign(math.log1p(abs(number)), number)

    if value in values:
        return value
    numbers = [other for other in values if is_number(other)]
    return min(numbers, key=lambda other: abs(size(other) - size(value))) if numbers and is_number(value) else values[0]


@dataclass(frozen=True)
class Structure:
    """The values to try for one structure of a kernel. Choices in no stage bear on all stages."""

    kind: type[Config]
    choices: Mapping[str, tuple[Value, ...]]  # each sorted
    stages: Mapping[str, tuple[str, ...]]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.choices.values()))

    @property
    def shared(self) -> tuple[str, ...]:
        return tuple(name for name in self.choices if not any(name in stage for stage in self.stages.values()))

    def _changed(self, config: Config, changes: Mapping[str, Value]) -> Config:
        """`replace` for values of this space, which need no check. A search makes hundreds of thousands of these."""
        if self.kind.__post_init__ is not Config.__post_init__:
            return replace(config, **changes)
        changed = object.__new__(self.kind)
        vars(changed).update(vars(config), **changes)
        return changed

    @cached_property
    def _first(self) -> Config:
        return self[0]

    @cached_property
    def _free(self) -> list[str]:
        return [name for name, values in self.choices.items() if len(values) > 1]

    def __iter__(self) -> Iterator[Config]:
        for values in itertools.product(*self.choices.values()):
            yield self.kind(**dict(zip(self.choices, values, strict=True)))

    def __getitem__(self, index: int) -> Config:
        values = {}
        for name, choices in self.choices.items():
            index, at = divmod(index, len(choices))
            values[name] = choices[at]
        return self.kind(**values)

    def draw(self, rng: random.Random) -> Config:
        return self._changed(self._first, {name: rng.choice(values) for name, values in self.choices.items()})

    def snap(self, config: Config) -> Config:
        """The nearest config within the space."""
        return self.kind(**{name: _nearest(getattr(config, name), values) for name, values in self.choices.items()})

    def mutate(self, config: Config, rng: random.Random) -> Config:
        """Step a few choices to a value next to theirs, now and then to any value."""
        changes, free = {}, self._free
        for name in rng.sample(free, min(len(free), rng.choice((1, 1, 2, 2, 3, 4)))):
            values = self.choices[name]
            at = values.index(getattr(config, name))
            steps = [other for other in (at - 1, at + 1) if 0 <= other < len(values)]
            changes[name] = rng.choice(values) if rng.random() < 0.2 else values[rng.choice(steps)]
        return self._changed(config, changes)

    def neighbours(self, config: Config) -> Iterator[Config]:
        """All that are one step away."""
        for name, values in self.choices.items():
            at = values.index(getattr(config, name))
            yield from (
                self._changed(config, {name: values[other]}) for other in (at - 1, at + 1) if 0 <= other < len(values)
            )

    def detour(
        self, start: Config, step: Config, others: Iterable[Config], allowed: Callable[[Config], bool]
    ) -> Config | None:
        """Where the step from `start` is not allowed alone, the same step with the other changes that it needs.

        They come from one of `others` that has the new value and is allowed. None if there is no such config.
        """
        (name,) = (name for name in self.choices if getattr(start, name) != getattr(step, name))
        alike = (other for other in others if type(other) is self.kind and getattr(other, name) == getattr(step, name))
        found, before = next(filter(allowed, alike), None), None
        while found is not None and found != before:  # undoing one change may free another
            before = found
            for each in self.choices:
                if allowed(nearer := self._changed(found, {each: getattr(step, each)})):
                    found = nearer
        return found

    def cross(self, config: Config, other: Config) -> Iterator[Config]:
        """One config with a stage of the other. Both halves are usually compiled already."""
        for names in self.stages.values():
            yield self._changed(config, {name: getattr(other, name) for name in names})


@dataclass(frozen=True)
class Space:
    structures: Mapping[type[Config], Structure]
    trait: Callable[[Config], float] | None = field(default=None, repr=False, compare=False)  # see `Target.trait`

    @property
    def size(self) -> int:
        return sum(structure.size for structure in self.structures.values())

    def __contains__(self, config: Config) -> bool:
        structure = self.structures.get(type(config))
        return structure is not None and all(getattr(config, name) in each for name, each in structure.choices.items())

    def _parameter(self, kind: type[Config], choice: str) -> str:
        """Optuna holds one list of values for each name, and two structures may list a choice differently."""
        return choice if len(self.structures) == 1 else f"{kind.structure}.{choice}"

    def parameters(self, config: Config) -> dict[str, Value]:
        """A config of this space as a trial's parameters."""
        choices = {self._parameter(type(config), name): value for name, value in vars(config).items()}
        return {"structure": config.structure, **choices}

    def suggest(self, trial: Trial) -> Config:
        """Has the trial's sampler choose a structure, and then each of that structure's choices."""
        kinds = {kind.structure: kind for kind in self.structures}
        kind = kinds[trial.suggest_categorical("structure", tuple(kinds))]
        choices = self.structures[kind].choices.items()
        return kind(**{name: trial.suggest_categorical(self._parameter(kind, name), each) for name, each in choices})


def _parse_structure(kind: type[Config], table: Mapping[str, Any], base: Structure | None) -> Structure:
    choices = dict(base.choices) if base else {}
    stages = dict(base.stages) if base else {}

    def take(name: str, values: Any) -> None:
        values = values if isinstance(values, list) else [values]
        if not values:
            raise InputError(f"{name} has no values. List at least one, or leave it out.")
        if "none" not in kind.choices().get(name, ("none",)):  # TOML has no None
            values = [None if value == "none" else value for value in values]
        for value in values:
            kind.check_value(name, value)
        choices[name] = _in_order(values)

    for key, content in table.items():
        if isinstance(content, dict):
            for name, values in content.items():
                take(f"{key}_{name}", values)
            stages[key] = tuple(name for name in kind.choices() if name.startswith(f"{key}_"))
        else:
            take(key, content)
    usual = {name: _in_order(values) for name, values in kind.choices("usual").items()}
    return Structure(kind, usual | choices, stages)


def whole_space(problem: Problem) -> Space:
    return Space({kind: _parse_structure(kind, {}, None) for kind in problem.structures})


def load_space(path: Path, problem: Problem, base: Space | None = None) -> Space:
    """A choice that the file leaves out takes its values from `base`, or else all that the kernel accepts."""
    text = read_text(path)
    if any(line.count(".") > 10 * MAX_DEPTH for line in text.split("\n")):  # The parser's memory grows with the square.
        raise InputError(f"{path} is nested over {MAX_DEPTH} deep, which no space is.")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {error}.") from None
    if (op := document.pop("op", problem.op)) != problem.op:
        raise InputError(f"{path} is a space for {op!r}, not for {problem.op!r}. Pass another file to --space.")
    example = f"[{problem.structures[0].structure}]"
    structures = {}
    for name, table in document.items():
        if not isinstance(table, dict):
            raise InputError(f"{path}: {name} stands outside any structure. Put it under one, such as {example}.")
        try:
            kind = problem.structure_named(name)
            structures[kind] = _parse_structure(kind, table, base.structures.get(kind) if base else None)
        except InputError as error:
            raise InputError(f"{path}, [{name}]: {error}") from None
    if not structures:
        raise InputError(f"{path} names no structure. Add one, such as {example}.")
    return Space(structures)
