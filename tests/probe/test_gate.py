"""The rule that the probe touches only what it was handed: in the source, at the gate, and in whole jobs."""

import ast
import math
import threading

import pytest
import torch
from harness import ROOT
from in_process import InProcess
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ddplaunch.nan.writes import Writes
from ddplaunch.probe.tensors.gate import readable
from ddplaunch.probe.tensors.mailbox import ROWS, WIDTH, Inbox

IN_A_RANK = [
    path
    for part in ("probe", "rank", "checks", "nan", "checkpoints", "rehearsal")
    for path in (ROOT / "ddplaunch" / part).rglob("*.py")
    if path.stem not in ("judge", "words", "records", "experiment")
]
# Besides the gate: what runs only in a job that is lost or leaving, or under a flag that asks for it.
MAY_COMPUTE = ("probe/tensors/", "probe/postmortem/", "nan/origin/", "nan/skip.py", "rehearsal/")
ARITHMETIC = {
    *("item", "tolist", "detach", "clone", "copy_", "to", "float", "cpu", "numpy", "sum", "mean", "norm", "max", "min"),
    *("amax", "amin", "aminmax", "isnan", "isinf", "isfinite", "equal", "any", "all", "cat", "stack", "as_strided"),
}
PYTHONS_OWN = {
    *("_getframe", "_current_frames", "_current_exceptions", "_register_atexit", "_exit", "_replace"),
    *("_args", "_target", "_popen", "_sock"),
}


def attributes_in(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]


@pytest.mark.fast
def test_no_heap_walk_and_no_raw_address():
    used = {(path.name, node.attr) for path in IN_A_RANK for node in attributes_in(path)}
    assert not [name for name, attribute in used if attribute in ("get_objects", "get_referrers", "get_referents")]
    assert {name for name, attribute in used if attribute in ("from_address", "data_ptr")} == {"mailbox.py"}


@pytest.mark.fast
def test_tensor_arithmetic_stands_behind_the_gate():
    for path in (path for path in IN_A_RANK if not any(part in str(path) for part in MAY_COMPUTE)):
        calls = (node.func for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
        methods = {ast.unparse(call) for call in calls if isinstance(call, ast.Attribute) and call.attr in ARITHMETIC}
        assert not {name for name in methods if not name.startswith(("math.", "connection.", "self.channel."))}, path


@pytest.mark.fast
def test_private_names_of_torch_stand_in_one_package():
    for path in (path for path in IN_A_RANK if "torch_api" not in path.parts):
        nodes = (node for node in attributes_in(path) if node.attr[0] == "_" != node.attr[1])
        foreign = {node.attr for node in nodes if ast.unparse(node.value) not in ("self", "watch", "end")}
        assert foreign <= PYTHONS_OWN, path


def test_only_ordinary_dense_tensors_are_readable():
    freed, subclass = torch.ones(4), type("Own", (torch.Tensor,), {})
    freed.untyped_storage().resize_(0)
    odd = [torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch.ones(0), torch.ones(2).as_subclass(subclass)]
    assert all(found is None for found in readable([*odd, freed, torch.ones(2, dtype=torch.complex64), 1.0, None]))
    torch.vmap(lambda row: odd.append(readable([row, torch.ones(1)])) or row)(torch.ones(2, 2))
    assert odd[-1] == [None, None] and readable([torch.ones(2)])[0] is not None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_one_bad_number_is_found_and_a_sum_that_overflows_is_not_one(dtype):
    largest, gate = torch.finfo(dtype).max, InProcess().probe.gate
    finite = [[1.0], [largest] * 100, [-largest] * 50 + [largest] * 50]
    bad = [[*numbers, flaw] for numbers in finite for flaw in (math.nan, math.inf, -math.inf)]
    tensors = [torch.tensor(numbers, dtype=dtype) for numbers in (*finite, *bad, [math.inf], [math.inf, -math.inf])]
    assert gate.are_finite([*tensors, torch.ones(2, dtype=torch.int64)]) == [True] * 3 + [False] * 11 + [None]


def test_a_mode_sees_nothing_of_ours_and_a_dry_run_is_no_step():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    rank, seen, weight = InProcess(), [], torch.nn.Parameter(torch.ones(3))
    with FakeTensorMode():
        rank.backward(torch.ones(3, requires_grad=True).sum())
    optimizer, loss = rank.optimizer(torch.optim.SGD([weight], lr=1)), weight.sum() * math.nan
    with Log():
        rank.probe.step.backward_begins((loss,), accumulate_grad=True)
    assert optimizer and not seen and (rank.view().backwards, rank.view().nan.step) == (1, 0)


def test_ignoring_nan_reads_no_loss():
    rank, weight = InProcess(on_nan="ignore"), torch.nn.Parameter(torch.ones(3))
    rank.backward(weight.sum() * math.nan)
    assert rank.passes().loss is None and rank.view().nan is None


def test_a_saving_thread_judges_only_what_it_saves():
    rank, weight, judged = InProcess(), torch.nn.Parameter(torch.ones(3)), []
    optimizer = rank.optimizer(torch.optim.SGD([weight], lr=1))
    rank.backward(weight.sum())
    weight.data.fill_(math.nan)
    contents = Writes(rank.probe, rank.parts.nan)
    thread = threading.Thread(
        target=lambda: judged.append(contents.content_of([weight.detach().clone()], is_distributed=False))
    )
    thread.start()
    thread.join()
    assert optimizer and [*judged, contents.content_of([weight], is_distributed=False)] == ["unchecked", "non_finite"]


def test_the_search_for_an_origin_leaves_a_function_its_saved_tensors():
    class ReadOnce(torch.autograd.Function):
        clear_saved_tensors_on_access = True

        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * math.nan

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0]

    rank, weight = InProcess(), torch.nn.Parameter(torch.ones(3))
    rank.backward(ReadOnce.apply(weight).sum())
    assert weight.grad.tolist() == [1, 1, 1] and rank.view().nan.origin.operation.name == "ReadOnce"


def test_numbers_from_a_device_arrive_late_and_in_order():
    inbox, received = Inbox(host := torch.zeros(ROWS, WIDTH)), []
    rows = [inbox.expect(2, received.append) for _ in range(ROWS)]
    assert inbox.expect(1, received.append) is None
    host[rows[1], :2], host[rows[0], 0] = 2.0, math.nan
    assert not inbox.deliver() and received == []
    host[rows[0], 1] = 1.0
    inbox.deliver()
    assert str(received) == "[[nan, 1.0], [2.0, 2.0]]"


def test_a_row_that_is_never_filled_holds_up_no_later_number():
    inbox, received = Inbox(host := torch.zeros(ROWS, WIDTH)), []
    inbox.expect(1, received.extend)
    for number in range(20):
        host[inbox.expect(1, received.extend), 0] = number
    assert inbox.deliver() and received == list(range(20))


def test_a_model_whose_memory_is_unmapped_and_a_warning_of_torchs(lab):
    code = """
        import ctypes, mmap, warnings
        engine = nn.Module()
        engine.weight = nn.Parameter(torch.frombuffer(page := mmap.mmap(-1, 4096), dtype=torch.float32))
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(engine.weight.data_ptr()), 4096, 0)
        group = optimizer.param_groups[0]
        trained, group["params"] = group["params"], []  # as ZeRO-3 leaves it between steps
        for step in range(6):
            (loss_of() + (torch.nan if step == 3 else 0)).backward()
            group["params"] = trained
            optimizer.step()
            group["params"] = []
        with warnings.catch_warnings(record=True) as seen:
            for level in range(1, 9):
                model.module.forward = lambda: warnings.warn(str(level), stacklevel=level)
                with torch.no_grad():
                    model()
        assert __file__ in [frame.filename for frame in seen[1:]] and not any("ddplaunch/" in frame.filename for frame in seen)
    """
    lab.ddp(code, n=1).expect("ok")
