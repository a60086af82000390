"""What a method provides. It is a frozen dataclass whose fields are its settings, in one of six roles.

A recipe stacks at most one method of each role, and they run in the order of `ROLES`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.errors import one_of, real_number, switch, whole_number
from qworkbench.core.progress import OnProgress
from qworkbench.core.registry import Registry
from qworkbench.grids import QParams, QuantizedWeight
from qworkbench.methods.common.ranges import Fit
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.folds import Fold

if TYPE_CHECKING:
    from qworkbench.methods.common.problem import LayerProblem, Rounded, ScalingProblem
    from qworkbench.recipe import Recipe

ROLES = ("rotation", "scaling", "range", "solver", "descent", "tuning")
METHODS: Registry[type["Method"]] = Registry("method", "qworkbench.methods", lambda method: ROLES.index(method.role))


@dataclass(frozen=True)
class Setting:
    """Its default's type says what it may be: a switch, a number from `least` to `most`, or one of `choices`.

    label, about: for the form. takes_file: it may name a .safetensors file instead.
    of_ranges: it is about clipping, and so is idle in a stack that chooses its ranges in another way.
    """

    default: Any
    label: str
    about: str
    least: float = 0
    most: float = math.inf
    choices: Sequence[str] = ()
    takes_file: bool = False
    of_ranges: bool = False

    def checked(self, name: str, value: Any) -> Any:
        """The value as it will be kept. One that is not allowed raises a SettingError."""
        if self.takes_file and is_file(value):
            return str(value)
        if self.choices or isinstance(self.default, bool):
            return one_of(name, value, self.choices) if self.choices else switch(name, value)
        if isinstance(self.default, int):
            return whole_number(name, value, int(self.least), None if self.most == math.inf else int(self.most))
        return real_number(name, value, self.least, self.most)


def setting(default: Any, label: str, about: str, **limits: Any) -> Any:
    """A field of a method. `limits` are those of `Setting`."""
    return field(default=default, metadata={"setting": Setting(default, label, about, **limits)})


def seed_setting() -> Any:
    return setting(0, "Seed", "For the method's random choices", most=2**63 - 1)


def damping_setting(default: float) -> Any:
    return setting(default, "Damping", "Added to the Hessian's diagonal, as a share of its mean")


def is_file(value: object) -> bool:
    return str(value).endswith(".safetensors")


@dataclass(frozen=True)
class Method:
    """Subclass one of the roles below. The attributes say how it fits into a stack, and the hooks into a job."""

    name: ClassVar[str]
    role: ClassVar[str]
    summary: ClassVar[str]
    paper: ClassVar[str] = ""

    calibrated: ClassVar[bool] = True
    local: ClassVar[bool] = True  # it looks at nothing but one layer's weights and inputs
    standalone: ClassVar[bool] = True  # its name alone makes a recipe that can run
    finds_scales: ClassVar[bool] = False  # by itself, so `grid_options` would be passed over
    finds_ranges: ClassVar[bool] = False  # so no other method's clipping is used
    fits_zeros: ClassVar[bool] = False  # as fractions, which takes an asymmetric integer grid
    full_range: ClassVar[bool] = False  # it starts from signed scales, which leave no level unused
    revisits_codes: ClassVar[bool] = False  # so they have to be in ordinary groups
    groups_down: ClassVar[bool] = False  # it takes groups that run down the columns
    holds_columns: ClassVar[bool] = False  # it can leave some in float

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        """Each of its settings, by name."""
        return {item.name: item.metadata["setting"] for item in fields(cls)}

    @classmethod
    def clash(cls, other: type["Method"]) -> str | None:
        """Why it cannot be stacked with `other`, if it cannot."""
        return None

    @property
    def needs_hessian(self) -> bool:
        """Whether H has to be summed for it."""
        return self.calibrated

    @property
    def transforms(self) -> bool:
        """Whether it scales or rotates weights before they are rounded."""
        return False

    @property
    def scatters(self) -> bool:
        """Whether its groups are not runs of neighbours, so that a checkpoint needs an index of them."""
        return False

    @property
    def simulations(self) -> list[str]:
        """In words, whatever it makes the model do as it runs, besides multiplying."""
        return []

    @property
    def files(self) -> list[str]:
        """Those that it starts from."""
        return [getattr(self, name) for name in self.settings() if is_file(getattr(self, name))]

    def check(self, recipe: "Recipe") -> None:
        """Raise a SettingError if the rest of the recipe contradicts it."""

    def automatic(self, tokens_per_input: float) -> dict[str, Any]:
        """Defaults that depend on how much calibration there is."""
        return {}

    def conflicts(self, loaded: LoadedModel, structure: Structure) -> Iterator[str]:
        """Each reason why it cannot work on this model, with its remedy."""
        return iter(())

    def notices(self, loaded: LoadedModel, structure: Structure) -> Iterator[str]:
        """What there is to know of it on this model, short of a conflict."""
        return iter(())

    def memory(self, loaded: LoadedModel, structure: Structure, window: int) -> int:
        """The bytes that it needs beyond those of a block in hand, if calibration's longest `window` is so long."""
        return 0

    def ranges(self, problem: "LayerProblem", importance: Tensor | None) -> tuple[Tensor, QParams] | None:
        """The weights to round and their scales, if it chooses those. `importance` is each column's, to the solver."""
        return None


@dataclass(frozen=True)
class RotationMethod(Method):
    """Changes the basis of the residual stream."""

    role = "rotation"
    calibrated = local = False
    groups_down = transforms = True

    def start(self, model: PreTrainedModel, structure: Structure) -> Any:
        """The object that rotates this model, such as `quarot.Rotator`."""
        raise NotImplementedError


@dataclass(frozen=True)
class ScalingMethod(Method):
    """Divides each input channel by some t, and multiplies the weights' column by it."""

    role = "scaling"
    transforms = True
    scales_by_hessian: ClassVar[bool] = False

    @property
    def needs_hessian(self) -> bool:
        return False

    def folds(self, possible: Sequence[Fold]) -> list[Fold] | None:
        """The places where it scales. None, if it is set not to."""
        return list(possible)

    def scales(self, problem: "ScalingProblem") -> Tensor | None:
        """t: (inputs,). None leaves these layers as they are."""
        raise NotImplementedError


@dataclass(frozen=True)
class RangeMethod(Method):
    """Chooses each group's scale and zero point, in `ranges`."""

    role = "range"
    finds_ranges = True


@dataclass(frozen=True)
class Solver(Method):
    """Chooses each weight's level. Most need only `round`, which is a function of tensors."""

    role = "solver"
    implied: ClassVar[bool] = False  # it is the solver of a stack that names none
    rounds: ClassVar[bool] = True
    traces: ClassVar[bool] = False  # it takes a backward pass through the original, for its `guidance`
    corrects: ClassVar[bool] = False  # it aims at the original model's outputs, and is given a cross term
    takes_function: ClassVar[bool] = False  # from `study.quantize(solver=...)`

    def round(self, W: Tensor, H: Tensor, qparams: QParams) -> QuantizedWeight:
        """W is some rows of the layer, and H = XᵀX has no damping."""
        raise NotImplementedError

    def solve(self, problem: "LayerProblem") -> "Rounded":
        """Take the stack's scales, `round` the rows, and let any descent refine them."""
        W, qparams = problem.ranges()
        return problem.by_rows(W, qparams, lambda rows, own: self.round(rows, problem.H, own))

    @property
    def extra_tokens(self) -> int:
        """How many `extra_windows` adds."""
        return 0

    def extra_windows(self, original: LoadedModel, windows: Sequence[Sequence[int]], report: OnProgress) -> list[Any]:
        """Windows of tokens that it adds to the calibration's."""
        return []

    def guidance(
        self, model: PreTrainedModel, structure: Structure, names: list[str], windows: list[Tensor], report: OnProgress
    ) -> Any:
        """If it `traces`: a backward pass before the first block, which weighs tokens and outputs."""
        return None

    def kept_bytes(self, structure: Structure) -> list[int]:
        """What its guidance keeps for each block."""
        return []


@dataclass(frozen=True)
class DescentMethod(Method):
    """Improves on a solver's answer, one layer at a time."""

    role = "descent"
    finds_scales = revisits_codes = True

    def refine(self, W: Tensor, H: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
        """A better `weight` for W, by the error that H = XᵀX measures."""
        raise NotImplementedError


@dataclass(frozen=True)
class TuningMethod(Method):
    """Improves a whole block by gradient descent on its output. `pipeline.tuning` has the loop."""

    role = "tuning"
    local = False
    windows_per_step: ClassVar[int] = 1

    steps: int = setting(200, "Steps", "Steps of gradient descent for each block", least=1)
    seed: int = seed_setting()

    @property
    def needs_hessian(self) -> bool:
        return False

    @property
    def augments(self) -> bool:
        """Whether it also aims at what the float block makes of the quantized input."""
        return False

    def learner(self, W: Tensor, start: QuantizedWeight, fit: Fit) -> Any:
        """Called with the weights, it rounds them as `soft_round` does. It has the `parameters` that are learned."""
        raise NotImplementedError

    def optimizer(self, parameters: list[Tensor], log_scales: list[Tensor]) -> torch.optim.Optimizer:
        """`log_scales` are the channel scales, which are learned too if it `transforms`."""
        raise NotImplementedError


def rate_setting(default: float) -> Any:
    return setting(default, "Learning rate", "The size of the first step; it falls to zero")
