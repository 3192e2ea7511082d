import gzip
import json

import pytest
from harness import PLAIN, ROOT, until

pytestmark = pytest.mark.real_start
# Stand-ins for installed libraries, which import in no time. Each keeps what it found at its import.
LIBRARY = "import os, sys\nfound = os.environ.get('SETTING'), sys.getrecursionlimit(), sys.argv[1:]"


def with_libraries(lab, **others):
    for name, code in ({"first": LIBRARY, "second": LIBRARY} | others).items():
        lab.write(code, f"site-packages/{name}.py")
    return {"PYTHONPATH": str(lab.folder / "site-packages")}


@pytest.mark.parametrize(
    ("head", "files", "ahead"),
    [
        ("import util", {"util/__init__.py": "from . import net", "util/net.py": "import first"}, 2),
        ("sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent / 'src'))\nimport a", {"src/a.py": ""}, 2),
        ("log = logging.getLogger(__name__)\n@dataclasses.dataclass\nclass A:\n    x: int = 1", {}, 2),
        ("try:\n    import absent\nexcept ImportError:\n    pass", {}, 2),
        ("env = os.environ\nenv.update(SETTING='1')\nimport first\nenv['SETTING'] = '2'", {}, 2),
        ("try:\n    os.environ['ABSENT']\nexcept KeyError:\n    os.environ['SETTING'] = '1'", {}, 2),
        ("import argparse\nargparse.ArgumentParser().add_argument('--lr')", {}, 2),
        ("import first\nsys.setrecursionlimit(1234)", {}, 2),
        ("import first\nos.environ['SETTING'] = os.environ['RANK']", {}, 1),
        ("import first\nos.environ['SETTING'] = dict(os.environ)['RANK']", {}, 1),
        ("import first\nos.environ['SETTING'] = str(os.path.exists('last.pt'))", {}, 1),
        ("import first\nprint('once for each rank')", {}, 1),
        ("import first\nopen('log', 'a').write('x')", {}, 1),
        ("import first\nfor _ in range(10**7): pass", {}, 1),
        ("import first\nimport random\nassert random.random() < 2", {}, 1),
        ("import settings", {"settings.py": "import os\nos.environ['SETTING'] = os.getenv('LOCAL_RANK')"}, 0),
    ],
)
def test_imports_are_made_ahead_while_all_ranks_would_do_the_same(lab, head, files, ahead):
    for name, code in files.items():
        lab.write(code, name)
    tail = "import first, second\nprint(os.environ['RANK'], first.found, second.found)"
    words = ["--nproc", 2, lab.write(f"import dataclasses, logging, os, pathlib, sys\n{head}\n{tail}")]
    warm = lab.start("--start", "auto", *words, env=with_libraries(lab)).expect("ok")
    cold = lab.start("--start", "cold", *words, env=with_libraries(lab)).expect("ok")
    assert warm.report["start"]["preloaded"] == ["first", "second"][:ahead]
    assert bool(warm.report["start"]["reason"]) == (ahead < 2)
    assert sorted(warm.out.splitlines()) == sorted(cold.out.splitlines())
    assert "'log'" not in head or lab.read("log") == "x" * 4


PORTRAIT = """
import atexit, gc, json, multiprocessing, os, random, signal, sys, threading, traceback
import numpy.random
unflushed = open(f"unflushed{os.environ['RANK']}", "w")
unflushed.write("kept")
atexit.register(lambda: unflushed.write(" to the end"))
loaded = sys.modules.get("torch")
with sys.modules["_ddplaunch.rank.bootstrap"].probe.parts.probe.thread.inspection_lock:  # it opens files for a moment
    files = [os.readlink(f"/proc/self/fd/{n}") for n in range(64) if os.path.exists(f"/proc/self/fd/{n}")]
json.dump({
    "same": {
        "env": {k: v for k, v in os.environ.items() if "RUN_ID" not in k and "PORT" not in k and "ERROR_FILE" not in k},
        "argv": sys.argv, "orig": sys.orig_argv, "path": sys.path, "stack": [f.filename for f in traceback.extract_stack()],
        "signals": [str(signal.getsignal(s)) for s in range(1, 32)], "mask": list(signal.pthread_sigmask(0, [])),
        "files": sorted(name.split(":")[0] for name in files),
        "threads": [t.name for t in threading.enumerate()], "gc": gc.isenabled(), "comm": open("/proc/self/comm").read(),
        "process": [multiprocessing.current_process().name, multiprocessing.get_start_method(allow_none=True)],
        "leader": os.getsid(0) == os.getpid(), "torch threads": loaded and loaded.get_num_threads(), "seen": globals().get("SEEN"),
    },
    "own": [random.random(), numpy.random.rand(), loaded.rand(4).tolist() if loaded else os.getpid(),
            multiprocessing.current_process().authkey.hex()],
}, open(f"portrait{os.environ['RANK']}", "w"))
"""


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (
            "import os\nSEEN = os.environ.get('OMP_NUM_THREADS')\nos.environ['OMP_NUM_THREADS'] = '2'\nimport torch\n",
            ["pkg/train.py", "${local_rank}"],
        ),
        ("from . import helper\n", ["-m", "pkg.train", "a"]),
        ("import sys\nsys.path.append('more')\nimport extra\n", ["pkg/train.py"]),
    ],
)
def test_a_script_cannot_tell(lab, head, words):
    (
        lab.write("import numpy", "pkg/helper.py"),
        lab.write("import numpy", "more/extra.py"),
        lab.write("", "pkg/__init__.py"),
    )
    lab.write(head + PORTRAIT, "pkg/train.py")
    seen = {}
    for start in ("warm", "cold"):
        job = lab.start("--nproc", 2, "--start", start, *words).expect("ok")
        assert job.report["start"]["mode"] == start
        first, second = (json.loads(lab.read(f"portrait{rank}")) for rank in range(2))
        assert all(mine != theirs for mine, theirs in zip(first["own"], second["own"], strict=True))
        assert lab.read("unflushed1") == "kept to the end"
        seen[start] = first["same"], second["same"]
    for warm, cold in zip(seen["warm"], seen["cold"], strict=True):
        assert {key: (warm[key], cold[key]) for key in warm if warm[key] != cold[key]} == {}


@pytest.mark.parametrize(
    ("library", "why"),
    [
        ("import os; rank = os.environ.get('LOCAL_RANK')", "reads LOCAL_RANK"),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
            "leaves a thread",
        ),
        ("log = open('log', 'w')", "log open"),
        ("import os; rank = dict(os.environ).get('RANK')", "reads RANK"),
        ("import os; os.mkdir(lock := f'lock{os.getpid()}')\ntry: os.getenv('RANK')\nfinally: os.rmdir(lock)", "RANK"),
        ("import random; random.seed(0)", "seeds"),
        ("import mmap; shared = mmap.mmap(-1, 8)", "shared memory"),
        ("import sys, types; sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)", "GPU"),
        ("try:\n    import mine\nexcept ImportError:\n    pass", "a module of that name"),
    ],
)
def test_an_unsafe_import_is_left_to_the_ranks(lab, library, why):
    lab.write(library, "site-packages/timm.py"), lab.write("", "mine.py")
    words = ["--nproc", 2, "--start", "auto", lab.write("import numpy, timm")]
    env = {"PYTHONPATH": str(lab.folder / "site-packages")}
    start = lab.start(*words, env=env).expect("ok").report["start"]
    assert (start["mode"], start["preloaded"]) == ("warm", ["numpy"]) and why in start["reason"]
    assert why in lab.run("--dry-run", *words, env=env).out and not list(lab.folder.glob("lock*"))


def draws_of_two_ranks(lab, library, draw):
    lab.write(f"import first, dice\nprint([{draw} for each in dice.generators])")
    job = lab.start("--nproc", 2, "--start", "auto", "train.py", env=with_libraries(lab, dice=library)).expect("ok")
    return job.report["start"]["preloaded"], *map(json.loads, job.out.splitlines())


DICE = "import copy, os, random, secrets, uuid, numpy.random as np\n"


def test_generators_that_took_entropy_take_it_afresh_in_each_rank(lab):
    generators = "random, random.Random(), np, np.default_rng(), np.RandomState(), np.Generator(np.Philox())"
    preloaded, first, second = draws_of_two_ranks(lab, f"{DICE}generators = {generators}", "each.random()")
    assert preloaded == ["first", "dice"] and not set(first) & set(second)


def test_seeded_generators_are_kept_whatever_their_seed(lab):
    library = f"""{DICE}
big = 0x87351080E25CB0FAD77A44A3BE03B491
generators = [random.Random(big), np.default_rng(1), np.default_rng(big), np.RandomState(7), np.default_rng([big, 1])]
generators += [np.default_rng(child) for child in np.SeedSequence(big).spawn(2)]
generators[2].random()
"""
    preloaded, first, second = draws_of_two_ranks(lab, library, "each.random()")
    cold = {}
    exec(library, cold)
    assert preloaded == ["first", "dice"] and first == second == [
        generator.random() for generator in cold["generators"]
    ]


@pytest.mark.parametrize(
    ("code", "is_fixed"),
    [
        ("np.seed(); dice = np", False),
        ("np.seed(os.getpid()); dice = np", False),
        ("dice = np.RandomState(0); dice.seed()", False),
        ("dice = np.default_rng(secrets.randbits(128))", False),
        ("dice = random.Random(uuid.uuid4().int)", False),
        ("dice = np.default_rng(np.SeedSequence().spawn(1)[0])", False),
        ("dice = np.Generator(np.PCG64(1).jumped())", True),
        ("dice = copy.deepcopy(random.Random(1))", True),
        ("np.set_state(np.RandomState(1).get_state()); dice = np", True),
    ],
)
def test_an_import_whose_randomness_cannot_be_redone_is_left_to_the_ranks(lab, code, is_fixed):
    preloaded, first, second = draws_of_two_ranks(lab, f"{DICE}{code}\ngenerators = [dice]", "each.random()")
    assert preloaded == ["first"] and (first == second) == is_fixed


@pytest.mark.parametrize(
    ("code", "is_fixed"),
    [
        ("generators = [torch.manual_seed(2**40)]", True),
        ("own = torch.Generator(); own.seed(); generators = [own]", False),
    ],
)
def test_a_library_may_seed_torch(lab, code, is_fixed):
    _, first, second = draws_of_two_ranks(lab, f"import torch\n{code}", "each.initial_seed()")
    assert (first == second) == is_fixed


def test_a_smoke_test_gives_each_rank_its_own_hash_seed(lab):
    lab.write("import first\nprint(hash('word'))")
    job = lab.run("--smoke", "train.py", env=with_libraries(lab) | {"PYTHONHASHSEED": "random"})
    assert len(set(job.out.split())) == 2


def test_a_rank_that_raises_still_flushes_the_file_that_it_left_open(lab):
    lab.write("import first, gzip\nlog = gzip.open('log', 'wt')\ndef work():\n    log.write('kept') / 0\nwork()")
    job = lab.start("--start", "auto", "train.py", env=with_libraries(lab)).expect("crash")
    assert job.report["start"]["mode"] == "warm" and gzip.decompress((lab.folder / "log").read_bytes()) == b"kept"


def test_what_an_import_prints_is_printed_by_each_rank(lab):
    lab.write("print('hello')", "site-packages/timm.py")
    job = lab.start(
        "--nproc", 2, "--prefix", lab.write("import timm"), env={"PYTHONPATH": str(lab.folder / "site-packages")}
    )
    assert sorted(job.expect("ok").out.splitlines()) == ["[0] hello", "[1] hello"]


def test_a_restart_reads_the_script_afresh_and_survives_the_template(lab):
    lab.write("ready(); wait_for('go'); sys.exit(1)", preamble="import numpy\n" + PLAIN)
    job = lab.start("--nproc", 2, "--start", "warm", "--max-restarts", 1, "train.py")
    lab.await_ready()
    assert sum("train.py" in process.cmdline() and process.name().startswith("python") for process in job.tree()) == 2
    job.named("ddp-template").kill()
    lab.write("import numpy\nprint('mended')")
    lab.touch("go")
    assert job.expect("ok").out == "mended\n" * 2


def test_the_example_resumes_to_the_same_weights(lab):
    words = ["--nproc", 2, "--max-restarts", 1, ROOT / "examples/train.py", "--steps", 120]
    undisturbed = lab.start(*words).expect("ok")
    resumed = lab.start(*words, "--checkpoint", "last.pt", "--crash-at", 70).expect("ok")
    assert "resuming at step 50" in resumed.out
    assert resumed.out.splitlines()[-1] == undisturbed.out.splitlines()[-1]
    assert [attempt["verdict"]["kind"] for attempt in resumed.report["attempts"]] == ["crash", "ok"]
    assert "disk hiccup" in lab.run("report", "--log", 1, "--attempt", 0).out


def test_each_attempt_has_a_fresh_store_on_the_same_port(lab):
    job = lab.ddp(
        """
        print(os.environ["MASTER_PORT"], dist.distributed_c10d._get_default_store().add(f"visits{RANK}", 1))
        dist.barrier()
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """,
        "--max-restarts",
        1,
    )
    (line,) = set(job.expect("ok").out.splitlines())
    assert line.endswith(" 1")


@pytest.mark.parametrize(("flags", "attempts"), [([], 1), (["--restart-on-nan"], 2)])
def test_nan_restarts_only_on_request(lab, flags, attempts):
    job = lab.plain("__import__('ddplaunch').report(loss=float('nan'))", "--max-restarts", 1, *flags, n=1)
    assert len(job.expect("nan").report["attempts"]) == attempts


def test_restarts_leak_nothing(lab):
    code = """
        import ddplaunch
        ddplaunch.beat()
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if count in "15":
            open(f"at{count}.{RANK}", "w").close()
            wait_for(f"go{count}")
        sys.exit(1)
    """
    job = lab.start("--nproc", 2, "--max-restarts", 5, lab.write(code, preamble="import numpy\n" + PLAIN))

    def held():
        return sum(process.num_fds() for process in job.tree() if process.name().startswith("ddp")), len(job.tree())

    until(lambda: len(list(lab.folder.glob("at1.*"))) == 2)
    descriptors, processes = held()
    lab.touch("go1")
    until(lambda: len(list(lab.folder.glob("at5.*"))) == 2)
    # A probe's first message may still be on its way at the first count, with three descriptors in it.
    until(lambda: held()[0] <= descriptors + 6 and held()[1] == processes, 10)
    lab.touch("go5")
    job.expect("crash")
