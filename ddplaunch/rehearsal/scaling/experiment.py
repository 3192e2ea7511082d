"""`--check scaling`: a run on two ranks, two on one rank with the same samples, and one with them dealt otherwise."""

import math
from pathlib import Path

import numpy
from numpy.typing import NDArray

from ...protocol import rehearsal
from ...protocol.rehearsal import Plan
from ...words import count
from ..result import Result, cannot_tell
from ..runs import Runs, say
from .compare import Measured, compare, frame_for, obstacle_in_control, obstacle_in_record, obstacle_in_replay
from .records import COMPARED, ROLES, UPDATES, Difference, Factors, ScalingDiffers, Steps
from .words import WHAT_WAS_COMPARED, at_scale

_NEGLIGIBLE = 1e-8  # a tensor's gradient is only rounding below this share of the squared norm
_DOING = {
    "record": "on 2 ranks",
    "one": "on 1 rank with the same samples",
    "control": "the control",
    "dealt": "with the samples dealt otherwise",
}


def _read(path: Path) -> NDArray[numpy.float64]:
    return numpy.fromfile(path, numpy.float32).astype(numpy.float64)


def difference(gradient: Path, reference: Path) -> Difference:
    one, other = _read(gradient), _read(reference)
    own_norm, norm = (float(numpy.linalg.norm(array)) for array in (one, other))
    if one.shape != other.shape or not (0 < norm < math.inf and 0 < own_norm < math.inf):
        return Difference(math.nan, math.nan, math.nan)
    size, rest = numpy.linalg.norm(one - other) / norm, numpy.linalg.norm(one / own_norm - other / norm)
    return Difference(float(size), own_norm / norm, float(rest))


def factors(gradients: list[Path], references: list[Path], sizes: list[int]) -> Factors | None:
    """Fit a factor to each tensor over several updates, since in one update a single element always has a factor."""
    arrays = [list(map(_read, paths)) for paths in (gradients, references)]
    if any(len(array) != sum(sizes) for updates in arrays for array in updates):
        return None
    ones, others = (numpy.split(numpy.stack(updates), numpy.cumsum(sizes)[:-1], axis=1) for updates in arrays)
    total = sum(numpy.vdot(other, other) for other in others)
    fitted, rest = [], 0.0
    for one, other in zip(ones, others, strict=True):
        square = numpy.vdot(other, other)
        factor = float(numpy.vdot(one, other) / square) if square else 1.0
        rest += float(numpy.square(one - factor * other).sum())
        if square > _NEGLIGIBLE * total:
            fitted.append(factor)
    return Factors(min(fitted), max(fitted), math.sqrt(rest / total)) if fitted else None


def _have_the_same_samples(folder: str) -> bool:
    first, second = ([Path(folder, f"samples-{draw}-{rank}.pickle") for draw in COMPARED] for rank in (0, 1))
    return all(one.read_bytes() == other.read_bytes() for one, other in zip(first, second, strict=True))


def examine(runs: Runs) -> Result:
    shared, folders, steps = runs.new_folder(), dict[str, str](), dict[str, Steps]()

    def between(role: str, reference: str, update: int) -> Difference:
        return difference(*(Path(folders[name], f"gradient-{update}-0") for name in (role, reference)))

    def control() -> tuple[Difference, Difference]:
        reordered = (between("control", "one", update) for update in COMPARED)
        return between("control", "one", 2), max(reordered, key=lambda found: (math.isnan(found.size), found.size))

    for role, (ranks, _) in ROLES.items():
        say(f"scaling: {_DOING[role]}")
        run = runs.run(Plan(check="scaling", role=role, shared_folder=shared), ranks=ranks)
        runs.undo()  # so that the next run finds no checkpoint to resume from
        told = rehearsal.read_all(run.folder, "steps", Steps)
        if run.ending != "ok" and len(told.get(0, Steps()).passes) < UPDATES:
            how = f"on {count(ranks, 'rank')}, in float32 and without loader workers"
            error = f" ({run.error})" if run.error else ""
            return cannot_tell(f"{how}, {run.summary}{error}; make it run like that")
        why = obstacle_in_record(told) if role == "record" else obstacle_in_replay(steps["record"], told.get(0), ranks)
        if why:
            return cannot_tell(why)
        folders[role], steps[role] = run.folder, told[0]
        if role == "record" and _have_the_same_samples(shared):
            return cannot_tell("both ranks load the same samples, so nothing is split; add a DistributedSampler")
        if role == "record":
            rehearsal.write(shared, "steps", told[0])
        if role == "control" and (why := obstacle_in_control(*control(), steps["one"].noise)):
            return cannot_tell(why)

    again, reordered = control()
    own, whole = ([Path(folders[role], f"gradient-{update}-0") for update in COMPARED] for role in ("record", "one"))
    measured = Measured(
        own=[between("record", "one", update) for update in COMPARED],
        again=again,
        reordered=reordered,
        by_length=between("dealt", "one", 0),
        by_length_in_update=between("dealt", "one", 1),
        same_batch=between("dealt", "one", 2),
        between_ranks=difference(*(Path(folders["record"], f"gradient-0-{rank}") for rank in (0, 1))),
        factors=factors(own, whole, steps["record"].sizes),
    )
    check = compare(measured, steps["record"], steps["one"], runs.spec.real_ranks)
    causes = [fact.cause for finding in check.findings for fact in finding.facts if isinstance(fact, ScalingDiffers)]
    details = [WHAT_WAS_COMPARED] if check.state == "held" else []
    details.append(at_scale(steps["one"], steps["record"], max(runs.spec.real_ranks, 2)))
    return Result(check, frame_for(steps["record"], causes[0]) if causes else None, details)
