"""The words for where the time and the memory go."""

from collections.abc import Mapping

from ..durations import format_duration
from ..protocol import facts
from ..protocol.frames import Frame
from ..protocol.observations import Fact
from ..protocol.probe import MemoryGrowth
from ..words import count, size
from .words import Words, frame_line

_DOING = {"compute": "computing", "data": "waiting for data", "saving": "saving", "other": "outside the model"}
_FOR_A_LINE = "Do that less often, or in a background thread."
_FOR_SAVING = "Save less often, or with torch.distributed.checkpoint.async_save."
_FOR_COMPUTE = "Give the ranks equally large batches, and check its GPU's clock and other users with nvidia-smi."
_NO_SYNC = "Run all but the last pass of each update, forward and backward, inside `with model.no_sync():`."
_FOR_AVERAGING = (
    "Use a larger batch for each rank, or accumulate under no_sync. If steps are long already, even out their lengths "
    "between ranks, and test the links with `ddplaunch doctor`."
)
_FOR_GROWTH = {
    "host": "Look for a list or a dict that grows with each step, such as losses kept without .item(). With loader "
    "workers, keep large Python lists of the data set in a NumPy array.",
    "/dev/shm": "Tensors from a loader's workers live there: .clone() those that you keep. Or give it more room, in "
    "Docker with --shm-size.",
}


def split_in_words(shares: Mapping[str, float]) -> str:
    """Like "81% compute, 9% data, 7% averaging"."""
    return ", ".join(f"{share:.0%} {use}" for use, share in shares.items() if share > 0.005)


def rate_in_words(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" if rate >= 1 else f"{rate:.2g}"


def _for_data(workers: int | None) -> str:
    if not workers:
        return "Pass num_workers=4 or more to the DataLoader, so that it loads while the model computes."
    return (
        f"The loader has {count(workers, 'worker')}. Raise num_workers if cores are free, and pass "
        "persistent_workers=True; or make samples cheaper to read."
    )


def _quoted(frame: Frame) -> str:
    return f"  {frame_line(frame)}"


def words_for_time(fact: Fact, who: str) -> Words | None:
    match fact:
        case facts.SlowData(share, frame, workers):
            details = [f"On {who}, most of all at:", _quoted(frame)]
            return Words(f"{share:.0%} of the time goes to waiting for data", details, [_for_data(workers)])
        case facts.SlowRank(cost, use, share, frame, workers):
            fixes = {"compute": _FOR_COMPUTE, "data": _for_data(workers), "saving": _FOR_SAVING}
            details = [
                f"Meanwhile it spends {share:.0%} of its time {_DOING.get(use, use)}, most of all at:",
                _quoted(frame),
            ]
            return Words(f"the others wait {cost:.0%} of their time for {who}", details, [fixes.get(use, _FOR_A_LINE)])
        case facts.SlowLine(share, frame, is_saving):
            details = [f"On {who}, outside the model and the loader:", _quoted(frame)]
            return Words(
                f"{share:.0%} of the time goes to one line", details, [_FOR_SAVING if is_saving else _FOR_A_LINE]
            )
        case facts.SlowAveraging(share, frame, passes):
            each = (
                f"Gradients are averaged in each of an update's {passes} backward passes:"
                if passes > 1
                else "Most of all at:"
            )
            summary = f"{share:.0%} of every rank's time goes to averaging and waiting for peers"
            return Words(summary, [each, _quoted(frame)], [_NO_SYNC if passes > 1 else _FOR_AVERAGING])
        case MemoryGrowth(subject, rate, seconds_left, limit, is_cgroups):
            what = f"the host memory of {who}" if subject == "host" else f"/dev/shm on the host of {who}"
            whose = "the cgroup's" if is_cgroups else "the host's" if subject == "host" else "its"
            left = f"At that rate {whose} {size(limit)} would be full in {format_duration(seconds_left)}."
            return Words(f"{what} grows by {size(round(rate * 60))} a minute", [left], [_FOR_GROWTH.get(subject, "")])
    return None
