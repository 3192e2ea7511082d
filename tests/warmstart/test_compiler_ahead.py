"""torch's compiler is imported once, and a rank still gets it with the settings that it has under torchrun."""

import json
import os
from collections import defaultdict

import pytest
from harness import TORCHRUN

from ddplaunch.warmstart import compiler

pytestmark = pytest.mark.real_start
SCRIPT = """
    import json, logging.config, os, sys, tempfile, torch
    print(end="")  # the warm start ends here
    torch.manual_seed(0)
    before = [name for name in sys.modules if name.startswith(("torch._dynamo", "torch._inductor"))]
    before += [os.environ.get("TORCHINDUCTOR_CACHE_DIR"), tempfile.tempdir]
    open("was_ahead", "w").write(str("sympy" in sys.modules))
    logging.config.dictConfig({{"version": 1}})
    os.makedirs("run", exist_ok=True)
    os.chdir("run")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    {changes}
    weight = torch.ones(2, requires_grad=True)
    torch.optim.SGD([weight], lr=1)
    settings = {{
        name: {{key: repr(value).partition(" at 0x")[0] for key, value in module.get_config_copy().items() if not isinstance(value, set)}}
        for name, module in sys.modules.items() if name.startswith("torch.") and type(module).__name__ == "ConfigModuleInstance"
    }}
    from torch._dynamo import package
    settings["cache"] = [os.environ["TORCHINDUCTOR_CACHE_DIR"], vars(package.DynamoCache), sorted(os.listdir())]
    settings["loggers"] = sorted(name for name, logger in logging.root.manager.loggerDict.items() if name.startswith("torch._dynamo") and getattr(logger, "disabled", False))
    settings["others"] = [before, torch.manual_seed.__code__.co_name, sys.modules["sympy"].SYMPY_DEBUG]
    with torch._dynamo.config.patch(verbose=False):
        settings["compiled"] = torch.compile(lambda x: x * 2, backend="aot_eager")(weight).tolist()
    print(json.dumps(settings))
"""
CHANGES = {
    "the compiler's variables": 'os.environ.update(TORCHINDUCTOR_CACHE_DIR="cache", TORCHDYNAMO_VERBOSE="1", TORCHINDUCTOR_MAX_AUTOTUNE="1", TORCH_COMPILE_GRAPH_FORMAT="png")',
    "inductor first": 'tempfile.tempdir = os.getcwd(); import torch._inductor.config; torch._inductor.config.max_fusion_size = 3; os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"',
    "a setting through its package": 'os.environ["AOT_PARTITIONER_DEBUG"] = "1"; from torch._functorch import config; config.activation_memory_budget = 0.5',
    "a variable that is read for good": 'os.environ.update({"SYMPY_DEBUG": "True", "TORCHINDUCTOR_CACHE_DIR": "cache"})',
}


@pytest.mark.torch_api
@pytest.mark.parametrize("case", CHANGES)
def test_the_settings_are_those_under_torchrun(lab, case):
    script = lab.write(SCRIPT.format(changes=CHANGES[case]))
    ours = lab.start("--start", "warm", script).expect("ok")
    assert lab.read("was_ahead") == str("for good" not in case) and "--start cold" not in ours.err
    theirs = lab.run("--standalone", script, launcher=[TORCHRUN])
    assert json.loads(ours.out) == json.loads(theirs.out)


def test_a_script_without_an_optimizer_does_not_wait_for_the_compiler(lab):
    job = lab.start("--start", "warm", lab.write("import sys, torch\nprint('sympy' in sys.modules)")).expect("ok")
    assert job.out == "False\n"


def test_a_folder_added_in_mid_script_comes_before_what_the_compiler_imported(lab):
    lab.write("OWNER = 'the script'", "tools/statistics.py")
    script = """
        import sys, torch
        print("sympy" in sys.modules)
        sys.path.insert(0, "tools")
        import fractions, statistics, sympy
        torch.optim.SGD([torch.ones(1)], lr=1)
        print(statistics.OWNER, sys.modules["statistics"] is statistics, sympy.sympify(fractions.Fraction(1, 3)))
    """
    assert lab.start("--start", "warm", lab.write(script)).expect("ok").out == "True\nthe script True 1/3\n"


def test_a_look_at_source_files_is_no_use_of_the_working_folder():
    """torch 2.10 takes one as it registers an operator."""
    readers = defaultdict(set)
    sources = {"looks": "import inspect; inspect.getabsfile(None, 'relative.py')", "uses": "os.path.abspath('logs')"}
    with compiler._noting_inputs(readers):
        for name, source in sources.items():
            exec(source, {"__name__": name, "__spec__": True, "os": os})
    assert "uses" in readers and "looks" not in readers


def test_an_import_hook_may_refuse_the_compiler(lab):
    script = """
        import sys, torch
        print("sympy" in sys.modules)
        class Refusal:
            def find_spec(self, name, *_):
                if name == "torch._inductor":
                    raise AttributeError(name)
        sys.meta_path.insert(0, Refusal())
        print(hasattr(torch, "_inductor"))
        del sys.meta_path[0]
        torch.optim.SGD([torch.ones(1)], lr=1)
        print(hasattr(torch, "_inductor"))
    """
    assert lab.start("--start", "warm", lab.write(script)).expect("ok").out == "True\nFalse\nTrue\n"


@pytest.mark.torch_api
@pytest.mark.parametrize("ending", ["pass", "1 / 0", "torch.optim.SGD([torch.ones(1)], lr=1), 1 / 0"])
def test_the_compilers_libraries_add_nothing_to_a_ranks_last_words(lab, ending):
    code = f"""
        import os, torch, torch.optim
        class Kept:
            def __del__(self, write=os.write):
                write(2, b"freed\\n")
        kept = Kept()
        print(end="")
        {ending}
    """
    job = lab.run("--start", "warm", lab.write(code))
    assert "freed" in job.err and "leak" not in job.err and job.code == (ending != "pass")
