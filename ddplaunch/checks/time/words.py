"""The words for where the time and the memory go."""

from collections.abc import Mapping

from ...durations import format_duration
from ...protocol.frames import Frame
from ...protocol.wording import Words, frame_line, say
from ...words import count, size
from .records import MemoryGrowth, SlowAveraging, SlowData, SlowLine, SlowRank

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
    """Return text like "81% compute, 9% data, 7% averaging"."""
    return ", ".join(f"{share:.0%} {use}" for use, share in shares.items() if share > 0.005)


def rate_in_words(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" if rate >= 1 else f"{rate:.2g}"


def _for_data(workers: int | None) -> str:
    if workers is None:
        return "Load in more workers, or make samples cheaper to read."
    if not workers:
        return "Pass num_workers=4 or more to the DataLoader, so that it loads while the model computes."
    return f"The loader has {count(workers, 'worker')}. Add more if cores are free, or make samples cheaper to read."


def _quoted(frame: Frame) -> str:
    return f"  {frame_line(frame)}"


def _slow_data(fact: SlowData, who: str) -> Words:
    details = [f"On {who}, most of all at:", _quoted(fact.frame)]
    if fact.holds_peers_up:
        details.append("Ranks also wait for each other's batches, which counts as averaging.")
    whose = "the time" if fact.is_on_all else f"the time of {who}"
    return Words(f"{fact.share:.0%} of {whose} goes to waiting for data", details, [_for_data(fact.workers)])


def _slow_rank(fact: SlowRank, who: str) -> Words:
    fixes = {"compute": _FOR_COMPUTE, "data": _for_data(fact.workers), "saving": _FOR_SAVING}
    details = [
        f"Meanwhile it spends {fact.own_share:.0%} of its time {_DOING.get(fact.use, fact.use)}, most of all at:",
        _quoted(fact.frame),
    ]
    return Words(
        f"the others wait {fact.share:.0%} of their time for {who}", details, [fixes.get(fact.use, _FOR_A_LINE)]
    )


def _slow_line(fact: SlowLine, who: str) -> Words:
    details = [f"On {who}, outside the model and the loader:", _quoted(fact.frame)]
    return Words(
        f"{fact.share:.0%} of the time goes to one line", details, [_FOR_SAVING if fact.is_saving else _FOR_A_LINE]
    )


def _slow_averaging(fact: SlowAveraging, who: str) -> Words:
    summary = f"{fact.share:.0%} or more of every rank's time goes to averaging and waiting for peers"
    if fact.passes > 1:
        lead = f"Gradients are averaged in each of an update's {fact.passes} backward passes:"
        return Words(summary, [lead, _quoted(fact.frame)], [_NO_SYNC])
    return Words(summary, ["Most of all at:", _quoted(fact.frame)], [_FOR_AVERAGING])


def _memory_growth(fact: MemoryGrowth, who: str) -> Words:
    what = f"the host memory of {who}" if fact.subject == "host" else f"/dev/shm on the host of {who}"
    whose = "the cgroup's" if fact.is_cgroups else "the host's" if fact.subject == "host" else "its"
    left = f"At that rate {whose} {size(fact.limit)} would be full in {format_duration(fact.seconds_left)}."
    return Words(f"{what} grows by {size(round(fact.rate * 60))} a minute", [left], [_FOR_GROWTH.get(fact.subject, "")])


say(SlowData, _slow_data)
say(SlowRank, _slow_rank)
say(SlowLine, _slow_line)
say(SlowAveraging, _slow_averaging)
say(MemoryGrowth, _memory_growth)
