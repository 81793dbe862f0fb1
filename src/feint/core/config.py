"""The typed configuration of a run, and its conversion to and from the stored JSON."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from torch import Tensor

from feint.core.constraints import FeasibleSet
from feint.core.criteria import Goal
from feint.core.goal_selection import parse_vector_goal
from feint.core.vector_goal import VectorGoal
from feint.engine.model import Access, ChannelOrder, Layout
from feint.engine.outputs import OutputKind
from feint.engine.prepared_model import Precision
from feint.ops.quantization import LEVELS, LEVELS_16_BIT

RunKind = Literal["attack", "evaluation"]
ThreatSpace = Literal["input", "source"]

INTERFACE_FIELDS = ("mean", "std", "input_range", "layout", "outputs")
"""The keywords of `Model` that change its outputs without changing its weights."""


@dataclass(frozen=True)
class ThreatModel:
    """The perturbations that an attacker may make.

    Attributes:
        eps: The budget, as a number or per image. None means that there is no bound.
        norm: The norm of the budget and of the reported distances.
        minimize: Whether the search is for the nearest adversarial example.
        quantization_levels: Pixel values must be multiples of 1 / `quantization_levels`: 255 for
            8-bit images, 65535 for 16-bit ones. None allows real values.
        space: The pixels on which the budget is measured. `"input"` is the model's input, after
            resizing and cropping and before normalization. `"source"` is the image file, at its
            own size.

    Example:
        >>> attacks.PGD(eps=0.5, norm="l2").get_threat_model().norm
        'l2'
    """

    eps: float | Sequence[float] | Tensor | None = None
    norm: str = "l2"
    minimize: bool = False
    quantization_levels: int | None = None
    space: ThreatSpace = "input"

    def get_eps(self, index: int) -> float | None:
        """Return the budget of the image at `index`, or None if there is no bound."""
        eps: Any = self.eps
        is_per_image = isinstance(eps, Sequence) or getattr(eps, "ndim", 0) > 0
        return None if eps is None else float(eps[index] if is_per_image else eps)

    def build_feasible_set(self, images: Tensor, eps: Tensor, mask: Tensor | None) -> FeasibleSet:
        """Return the feasible set around `images`, given their rows of `eps` and `mask`."""
        levels = self.quantization_levels
        return FeasibleSet.from_images(images, eps, self.norm, mask, bool(levels), levels or LEVELS)


@dataclass(frozen=True)
class DefenseConfig:
    """An input filter in front of the model.

    Attributes:
        description: Its `repr`.
        name: The name of its class.
        parameters: The keywords of its constructor.
    """

    description: str
    name: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_description(cls, description: str) -> Self:
        """Migrate the `repr` that earlier runs store, such as `JPEG(quality=75)`."""
        match = re.fullmatch(r"(\w+)\((\w+)=(\d+)\)", description)
        return cls(description, match[1], {match[2]: int(match[3])}) if match else cls(description)


@dataclass(frozen=True)
class ModelConfig:
    """The attributes of the attacked `Model` that a run records.

    Attributes:
        defenses: The filters in front of the model, innermost first.
    """

    name: str
    access: Access
    mean: Sequence[float] | None
    std: Sequence[float] | None
    input_range: Sequence[float]
    layout: Layout
    outputs: OutputKind | None
    defenses: tuple[DefenseConfig, ...] = ()
    channel_order: ChannelOrder = "rgb"

    def get_interface(self) -> dict[str, Any]:
        """Return the normalization, input range, layout and output kind, as keywords of `Model`."""
        interface = {name: getattr(self, name) for name in INTERFACE_FIELDS}
        # A stored run without this key is RGB, and must compare equal to a new one.
        return interface | ({"channel_order": "bgr"} if self.channel_order == "bgr" else {})


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that is needed to repeat a run, apart from the weights and the images.

    Attributes:
        model: The attacked model.
        threat_model: The allowed perturbations. Its `eps` is a float, a list or None.
        goal: The condition under which an image counts as adversarial.
        is_labeled: Whether labels were given. Otherwise the clean predictions serve as labels.
        is_targeted: Whether target classes were given.
        is_masked: Whether a mask restricted the perturbation.
        max_queries: The limit on model passes per image.
        precision: `"full"` if the search could not use optimized weights.
        seed: The seed of all random draws.
        image_shape: (channels, height, width) of the model's input.
        run_kind: Only an `"evaluation"` reports robust accuracy.
        attack_settings: The attack's name and hyperparameters, or the evaluation's effort.
        data_source: The source of the images, if `load_images` read them.
        preprocessing: A description of their resizing and cropping.
        vote_draws: The number of draws in each majority vote. None for a deterministic model.

    Example:
        >>> config = attacks.FGSM(eps=0.1)(model, images, labels, seed=1).config
        >>> config.run_kind, config.attack_name, config.threat_model.eps, config.seed
        ('attack', 'fgsm', 0.1, 1)
    """

    model: ModelConfig
    threat_model: ThreatModel
    goal: Goal
    is_labeled: bool
    is_targeted: bool
    is_masked: bool
    max_queries: int | None
    precision: Precision
    seed: int
    image_shape: tuple[int, ...]
    run_kind: RunKind = "attack"
    attack_settings: Mapping[str, Any] = field(default_factory=dict)
    data_source: str | None = None
    preprocessing: str | None = None
    vote_draws: int | None = None

    @property
    def attack_name(self) -> str | None:
        """The attack's name on the command line. None for an evaluation."""
        return self.attack_settings.get("attack") if self.run_kind == "attack" else None

    def to_json(self) -> dict[str, Any]:
        """Return the `settings` object of `summary.json`."""
        model, threat_model = self.model, self.threat_model
        optional = {
            "data": self.data_source,
            "preprocessing": self.preprocessing,
            "defences": [defense.description for defense in model.defenses] or None,
            "defense_configs": [asdict(defense) for defense in model.defenses] or None,
            "sixteen_bit": threat_model.quantization_levels == LEVELS_16_BIT or None,
            "draws": self.vote_draws,
            "threat_space": None if threat_model.space == "input" else threat_model.space,
            "criterion": self.goal.to_json() if isinstance(self.goal, VectorGoal) else None,
        }
        return {
            **self.attack_settings,
            "run_kind": self.run_kind,
            "model": model.name,
            "access": model.access,
            **model.get_interface(),
            "eps": threat_model.eps,
            "norm": threat_model.norm,
            "minimise": threat_model.minimize,
            "labelled": self.is_labeled,
            "targeted": self.is_targeted,
            "top_k": self.goal.top_k,
            "margin": self.goal.margin,
            "masked": self.is_masked,
            "eight_bit": threat_model.quantization_levels == LEVELS,
            "max_queries": self.max_queries,
            "precision": self.precision,
            "seed": self.seed,
            "image_shape": list(self.image_shape),
            **{key: value for key, value in optional.items() if value is not None},
        }

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        """Parse the `settings` object of `summary.json`.

        Raises:
            KeyError: A required key is missing.
        """
        remaining = dict(settings)
        pop = remaining.pop
        # Earlier runs of format 1 have neither `defense_configs` nor `run_kind`.
        migrated = tuple(map(DefenseConfig.from_description, pop("defences", ())))
        defenses = tuple(DefenseConfig(**entry) for entry in pop("defense_configs", ())) or migrated
        run_kind = pop("run_kind", "evaluation" if "effort" in settings else "attack")
        is_8_bit, is_16_bit = pop("eight_bit"), pop("sixteen_bit", False)
        levels = LEVELS_16_BIT if is_16_bit else LEVELS if is_8_bit else None
        space = pop("threat_space", "input")
        interface = {name: pop(name) for name in INTERFACE_FIELDS}
        interface["channel_order"] = pop("channel_order", "rgb")
        goal, criterion = Goal(top_k=pop("top_k"), margin=pop("margin")), pop("criterion", None)
        return cls(
            model=ModelConfig(pop("model"), pop("access"), **interface, defenses=defenses),
            threat_model=ThreatModel(pop("eps"), pop("norm"), pop("minimise"), levels, space),
            goal=parse_vector_goal(criterion) if criterion else goal,
            is_labeled=pop("labelled"),
            is_targeted=pop("targeted"),
            is_masked=pop("masked"),
            max_queries=pop("max_queries"),
            precision=pop("precision"),
            seed=pop("seed"),
            image_shape=tuple(pop("image_shape")),
            run_kind=run_kind,
            data_source=pop("data", None),
            preprocessing=pop("preprocessing", None),
            vote_draws=pop("draws", None),
            attack_settings=remaining,
        )
