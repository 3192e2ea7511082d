"""Where a NaN was born. In a verdict it is `facts.nan_origin`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from .frames import Frame


@dataclass
class Operand:
    shape: list[int]
    dtype: str
    low: float  # both are NaN if any element is
    high: float

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low)

    @property
    def has_infinity(self) -> bool:
        return math.isinf(self.low) or math.isinf(self.high)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


@dataclass
class Operation:
    name: str
    inputs: list[Operand] = field(default_factory=list)  # the inputs that still exist
    is_backward: bool = False
    is_infinite: bool = False  # the result is infinite, and not NaN
    is_certain: bool = True
    is_risky: bool = False  # it can make NaN of ordinary numbers, and not only by overflow
    was_given_it: bool = False  # it is only the first to have had that value among its inputs
    frame: Frame | None = None  # `frame` and `module` are known only when traced
    module: str = ""
    after: str = ""  # the nearest modules with parameters, in the order of the forward pass
    before: str = ""
    rivals: list[str] = field(default_factory=list)  # operations just before it, whose results are gone


@dataclass
class BadSample:
    part: str  # the part of the batch, such as "[1]" or "['labels']"
    is_nan: bool  # False means that it is infinite
    indices: list[int]  # positions in the data set; empty if rows cannot be told from the indices


@dataclass
class Origin:
    kind: Literal["sample", "forward", "backward", "weights", "divergence", "unknown"]
    step: int
    update: int
    is_traced: bool = False
    sample: BadSample | None = None
    batch: list[int] = field(default_factory=list)  # that step's indices in the data set
    operation: Operation | None = None
    infinity: Operation | None = None  # what made an infinite input of `operation`, or a NaN that backward met again
    parameter: str = ""  # the parameter that held NaN; or for the backward pass, the last that it reached
    trend: list[float] = field(default_factory=list)  # some of the losses, from where they began to grow
    trend_steps: int = 0

    @property
    def is_located(self) -> bool:
        """Whether the NaN was born on this rank, and not merely passed on by another."""
        return bool(self.kind == "sample" or (self.is_traced and self.operation and not self.operation.was_given_it))
