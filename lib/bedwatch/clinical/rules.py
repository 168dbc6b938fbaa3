"""The types of conf/severity_scores.yaml, which defines each score's inputs, windows and thresholds."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, Literal

from pydantic import model_validator

from bedwatch.package import CONF
from bedwatch.study.expressions import Expression, parse_expression
from bedwatch.study.loading import read_yaml
from bedwatch.study.section import Section

NOW, WINDOW_START = "now", "window_start"
AGE_SUFFIX = "_age_hours"
"""After an input's name: the hours since the observation of its `last` or `first` sample."""
MAX_AGE_YEARS = 200
Organ = Literal["respiratory", "cardiovascular", "haematological", "hepatic", "renal", "neurological", "other"]
Thresholds = list[float] | list[list[float]]
"""In order of severity; or such a list for each of the score's age bands."""


class Window(Section):
    select: Literal["worst", "last", "first", "hourly_rate"]
    """`hourly_rate` treats each sample as the amount since the one before."""
    hours: float
    """The window ends at the scoring time, and includes both of its ends."""
    around_icu_arrival: bool = False
    """The window extends `hours` to each side of the arrival in intensive care instead."""
    min_fraction: float = 1
    """For `hourly_rate`: the samples must span this fraction of `hours`."""


class Sample(Section):
    at: str
    """A variable, for each of its results in the window; a drug, for its orders; or NOW or WINDOW_START."""
    value: Expression
    """Of variables, drugs and shared `expressions`. Other variables than `at` take their latest result by then."""

    @model_validator(mode="before")
    @classmethod
    def _parse_name(cls, value: Any) -> Any:
        return {"at": value, "value": value} if isinstance(value, str) else value


class Input(Section):
    samples: list[Sample]
    fallbacks: list[list[Sample]] = []
    """Each counts only where `samples` and the earlier ones give no value."""
    worst: Literal["low", "high"] = "high"
    window: Window | None = None
    """Overrides the score's `window`."""
    needed: Expression = "1"
    """Of the score's inputs. The input is reported as missing only where this is true."""


class Rule(Section):
    """Points from `value` and one list of thresholds, or from the rules in `sum` or `max`. Missing values score 0."""

    value: Expression | None = None
    """Of inputs, the score's `expressions`, `age_months` and `birth_weight_g`. Without thresholds, it is the points."""
    below: Thresholds = []
    at_most: Thresholds = []
    at_least: Thresholds = []
    above: Thresholds = []
    points: list[float] = []
    """The points at each threshold. By default 1, 2, 3 and so on."""
    sum: list[Rule] = []
    max: list[Rule] = []
    max_points: float | None = None

    def iter_expressions(self) -> Iterator[str]:
        if self.value:
            yield self.value
        for rule in (*self.sum, *self.max):
            yield from rule.iter_expressions()


class Score(Section):
    label: str
    age_years: tuple[float, float] = (0, MAX_AGE_YEARS)
    """It applies from the first age at the stay's start to under the second."""
    min_postmenstrual_weeks: float = 0
    age_bands_months: list[float] = []
    """The ages at which the second and later bands start. A score with bands needs a known age."""
    window: Window
    windows: dict[str, Window] = {}
    """Overrides the window of these inputs."""
    dose_hours: float = 1
    """How long a drug's single dose counts."""
    expressions: dict[str, Expression] = {}
    organs: dict[Organ, Rule]
    is_integer: bool = True
    risk: Expression | None = None
    """The published probability of death, from `points`."""


class ScoreRules(Section):
    drugs: dict[str, list[str]]
    """The generic names of each drug, as in conf/drug_classes.yaml."""
    default_carry_hours: float
    carry_hours: dict[str, float]
    """How long a result stays valid in the `value` of another variable's sample."""
    expressions: dict[str, Expression]
    inputs: dict[str, Input]
    scores: dict[str, Score]

    def list_inputs(self, score_name: str) -> list[str]:
        score = self.scores[score_name]
        texts = [text for rule in score.organs.values() for text in rule.iter_expressions()]
        names = (name.removesuffix(AGE_SUFFIX) for name in _expand_names(texts, score.expressions))
        return [name for name in dict.fromkeys(names) if name in self.inputs]

    def list_samples(self, input_name: str) -> list[Sample]:
        definition = self.inputs[input_name]
        return [sample for samples in (definition.samples, *definition.fallbacks) for sample in samples]

    def list_variables(self, score_name: str) -> list[str]:
        """Return the dictionary's variables that the score reads."""
        samples = [sample for name in self.list_inputs(score_name) for sample in self.list_samples(name)]
        names = _expand_names([text for sample in samples for text in (sample.at, sample.value)], self.expressions)
        return [name for name in dict.fromkeys(names) if name not in (*self.drugs, NOW, WINDOW_START)]

    def list_absent_inputs(self, score_name: str, measured: Collection[str]) -> list[str]:
        """Return the inputs that the score always needs, and that have no sample among the variables `measured`."""
        present = {*measured, *self.drugs, NOW}
        return [
            name
            for name in self.list_inputs(score_name)
            if self.inputs[name].needed == "1" and present.isdisjoint(sample.at for sample in self.list_samples(name))
        ]

    def get_window(self, score_name: str, input_name: str) -> Window:
        score = self.scores[score_name]
        return score.windows.get(input_name) or self.inputs[input_name].window or score.window

    def dump_score(self, score_name: str) -> list[Any]:
        """Return all that determines the score's values, for a fingerprint."""
        inputs = {name: self.inputs[name] for name in self.list_inputs(score_name)}
        shared = self.model_dump(exclude={"inputs", "scores"})
        return [self.scores[score_name], inputs, shared]


def _expand_names(texts: list[str], expressions: dict[str, str]) -> Iterator[str]:
    """Yield the names in `texts`, with those of `expressions` replaced by the names that they read."""
    for name in (name for text in texts for name in parse_expression(text).names):
        yield from _expand_names([expressions[name]], expressions) if name in expressions else [name]


def describe_ages(score: Score) -> str:
    min_age, max_age = score.age_years
    return f"from {min_age:g} years" if max_age >= MAX_AGE_YEARS else f"from {min_age:g} to under {max_age:g} years"


@cache
def load_score_rules() -> ScoreRules:
    return ScoreRules.model_validate(read_yaml(CONF / "severity_scores.yaml"))
