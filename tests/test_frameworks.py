"""Real Lightning, Hugging Face Trainer, accelerate and DeepSpeed scripts."""

import pytest
import torch
from harness import DDP, LIMIT, TORCHRUN, until
from terminal import Terminal

from ddplaunch.probe.tensors.nested import saved_tensors_in

pytestmark = pytest.mark.frameworks

MODEL = """
import os, sys, time
import torch
{imports}

torch.manual_seed(0)
DATA = [{{"x": torch.randn(4), "labels": torch.randn(1)}} for _ in range(64)]

class Net({base}):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = torch.nn.Linear(4, 1), 0

    def forward(self, x, labels):
        self.calls += 1
        fault = os.environ.get("FAULT") if (os.environ["RANK"], self.calls) == ("1", 4) else None
        time.sleep(1000 if fault == "stuck" else 0)
        return {{"loss": (self.layer(x) - labels).square().mean() * (torch.nan if fault == "nan" else 1)}}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

for name, module in list(sys.modules.items()):
    if name.endswith(("lightning.fabric.utilities.rank_zero", "torchmetrics.utilities.prints")):
        assert module.rank_zero_only.rank == int(os.environ["RANK"]), name

net = Net()
{train}
if os.environ["RANK"] == "0":
    open("weights", "w").write(str(net.layer.weight.tolist()))
if os.environ.get("SKIP_FINALISING"):  # in which gloo's thread now and then aborts a rank under torchrun
    os._exit(0)
"""
SCRIPTS = {
    "lightning": MODEL.format(
        imports="import lightning",
        base="lightning.LightningModule",
        train="trainer = lightning.Trainer(accelerator='cpu', devices=2, strategy='ddp', max_epochs=2, logger=False)\n"
        "trainer.fit(net, torch.utils.data.DataLoader(DATA, batch_size=4))  # trains",
    ),
    "trainer": MODEL.format(
        imports="import datasets, pandas\nfrom transformers import Trainer, TrainingArguments",
        base="torch.nn.Module",
        train="arguments = TrainingArguments('out', use_cpu=True, per_device_train_batch_size=4, ddp_backend='gloo')\n"
        "Trainer(net, arguments, train_dataset=DATA).train()  # trains",
    ),
    "accelerate": MODEL.format(
        imports="from accelerate import Accelerator",
        base="torch.nn.Module",
        train="""
accelerator = Accelerator(cpu=True)
model, optimizer, loader = accelerator.prepare(net, net.configure_optimizers(), torch.utils.data.DataLoader(DATA, 4))
for batch in loader:
    accelerator.backward(model(**batch)["loss"])  # trains
    optimizer.step()
    optimizer.zero_grad()
accelerator.end_training()""",
    ),
}


@pytest.fixture(params=SCRIPTS)
def script(lab, request):
    return lab.write(SCRIPTS[request.param])


@pytest.mark.real_start
def test_the_result_is_torchruns_warm_and_cold(lab, script):
    assert lab.run("--nproc-per-node", 2, script, launcher=[TORCHRUN], env={"SKIP_FINALISING": "1"}).code == 0
    theirs = lab.read("weights")
    for start in ("warm", "cold"):
        (lab.folder / "weights").unlink()
        job = lab.start("--nproc", 2, "--start", start, script).expect("ok")
        assert lab.read("weights") == theirs
        assert job.report["start"]["mode"] == start
        assert start == "cold" or not job.report["start"]["reason"]
        print(job.report["start"], job.report["seconds"])


def test_nan_is_caught_in_the_users_code(lab, script):
    lab.start("--nproc", 2, script, env={"FAULT": "nan"}).expect("nan", [1], "step 3", lab.line("# trains"))


def test_nan_is_skipped(lab, script):
    lab.start("--nproc", 2, "--on-nan", "skip", script, env={"FAULT": "nan"}).expect("ok", [], "Dropped 1 step")
    assert "nan" not in lab.read("weights")


def test_a_stuck_rank_is_caught_in_the_users_code(lab, script):
    job = lab.start("--nproc", 2, "--hang-timeout", 5, script, env={"FAULT": "stuck"})
    job.expect("hang", [1], lab.line("time.sleep"))


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_lightnings_bars_leave_the_other_ranks_lines_alone(lab, bar):
    train = f"""
def validation_step(self, batch, index):
    if self.global_rank == 1 and index == 2:
        print("line", self.current_epoch)
    while self.current_epoch == 1 and index == 8 and not os.path.exists("go"):
        if "{bar}" == "RichProgressBar":  # its thread loses an update that comes while it draws
            self.trainer.progress_bar_callback.refresh()
        time.sleep(0.05)
Net.validation_step, loader = validation_step, torch.utils.data.DataLoader(DATA, batch_size=2)
options = dict(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, num_sanity_val_steps=0)
lightning.Trainer(callbacks=lightning.pytorch.callbacks.{bar}(), **options).fit(net, loader, loader)"""
    lab.write(MODEL.format(imports="import lightning", base="lightning.LightningModule", train=train))
    job = Terminal(lab, ["--nproc", 2, "train.py"], columns=150, env={"PYTHONWARNINGS": "ignore"})
    until(lambda: "[1] line 1" in job.lines and [line[:9] for line in job.lines[-2:]] == ["[0] Epoch", "[0] Valid"])
    lab.touch("go")
    job.expect("ok")
    assert {"[1] line 0", "[1] line 1"} <= set(job.lines) and any("Trainable params" in line for line in job.lines)
    # Lightning's own last message leaves one copy of its bar behind, under torchrun too.
    assert [line[:9] for line in job.lines if "Epoch" in line or "Valid" in line] == ["[0] Epoch"] * 2, job.err


FOR_GPUS = {
    "accelerator='cpu'": "accelerator='gpu', precision='16-mixed'",
    "use_cpu=True": "bf16=True, num_train_epochs=9, save_steps=5",
    "ddp_backend='gloo'": "ddp_backend='nccl'",
    "cpu=True": "mixed_precision='fp16'",
    "max_epochs=2": "max_epochs=9",
    "in loader:": "in (batch for epoch in range(9) for batch in loader):",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_same_scripts_for_gpus_pass_a_smoke_test(lab, name):
    script = SCRIPTS[name]
    for on_cpu, on_gpu in FOR_GPUS.items():
        script = script.replace(on_cpu, on_gpu)
    job = lab.start("--smoke", lab.write(script)).expect("ok", None, "every rank made 20 updates")
    assert {"replicas_differ", "same_batches"} <= set(job.report["checked"]) and not job.report["findings"]
    assert job.report["rehearsal"]["epochs"] > 2 and (job.report["rehearsal"]["saves"] or name == "accelerate")


def test_lightning_is_checked_for_scaling_on_fewer_ranks_than_its_devices(lab):
    script = SCRIPTS["lightning"].replace("accelerator='cpu', devices=2", "accelerator='gpu', devices=8")
    job = lab.start("--check", "scaling", "--nproc", 8, lab.write(script)).expect("ok", None, "from 4 to 32 samples")
    assert job.report["checked"] == ["scaling_differs"]


@pytest.mark.parametrize(("accelerator", "says"), [("cpu", "`devices` must be the ranks"), ("gpu", "names more GPUs")])
def test_lightnings_devices_must_fit_the_ranks(lab, accelerator, says):
    script = SCRIPTS["lightning"].replace("accelerator='cpu', devices=2", f"accelerator='{accelerator}', devices=4")
    assert "a limit of --cpu" not in lab.start("--smoke", lab.write(script)).expect("crash", None, says).screen


LANGUAGE_MODEL = """
    import sys, torch, transformers
    transformers.set_seed(0)
    texts = [{"input_ids": torch.randint(1, 50, (4 + n * 7 % 36,))} for n in range(400)]
    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=50)
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, save_strategy="epoch", average_tokens_across_devices=sys.argv[1] == "True"
    )
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    transformers.Trainer(model, arguments, collate, texts).train("--resume" in sys.argv or None)
"""


def test_trainer_passes_every_check(lab):
    job = lab.start("--check", "all", "--restart-args=--resume", lab.write(LANGUAGE_MODEL), True)
    job.process.wait(4 * LIMIT)  # it makes nine runs, and each imports transformers
    job.expect("ok")
    assert {"resume_differs", "scaling_differs"} <= set(job.report["checked"]) and not (lab.folder / "out").exists()


def test_trainer_without_its_average_over_devices_takes_a_mean_of_means(lab):
    job = lab.start("--check", "scaling", lab.write(LANGUAGE_MODEL), False).expect("finding", code=66)
    assert job.verdict["facts"]["scaling_differs"]["cause"] == "mean_of_means"


PLANTED = """
    import transformers
    kind, name = sys.argv[1:]
    if kind == "llama":
        sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=6, num_attention_heads=2, vocab_size=50)
        net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        batch = lambda: dict.fromkeys(["input_ids", "labels"], torch.randint(50, (2, 8)))
    else:
        net = transformers.ResNetForImageClassification(transformers.ResNetConfig(hidden_sizes=[16] * 4, embedding_size=8))
        batch = lambda: {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.randint(2, (4,))}
    net.get_submodule(name).register_forward_hook(lambda _, __, y: (y - 99).sqrt() if (RANK, step) == (1, 2) else y)
    model, optimizer = DDP(net), torch.optim.SGD(net.parameters(), lr=1e-4)
    for step in range(10**9):
        update(model(**batch()).loss)
"""


@pytest.mark.parametrize(
    ("kind", "module", "flags"),
    [
        ("llama", "model.embed_tokens", []),
        ("llama", "model.layers.2.self_attn.v_proj", ["--trace-nan"]),
        ("llama", "model.layers.5.mlp.down_proj", []),
        ("resnet", "resnet.embedder.embedder.convolution", ["--trace-nan"]),
        ("resnet", "resnet.encoder.stages.1.layers.2.layer.1.normalization", []),
        ("resnet", "resnet.encoder.stages.3.layers.0.shortcut.convolution", []),
    ],
)
def test_a_nan_in_a_real_model_is_placed_in_its_module(lab, kind, module, flags):
    job = lab.start("--nproc", 2, *flags, lab.write(PLANTED, preamble=DDP), kind, module).expect("nan", [1])
    operation = job.verdict["facts"]["nan_origin"]["operation"]
    assert (operation["name"], operation["module" if flags else "after"]) == ("sqrt", module)


ZERO = """
    import os, sys, deepspeed, torch
    stage, rank = int(sys.argv[1]), int(os.environ["RANK"])
    deepspeed.init_distributed("gloo")
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slowly, on this processor
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
    config |= {"fp16": {"enabled": True, "loss_scale": 128}} if "fp16" in sys.argv else {}
    engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters(), 0.01), config=config)
    torch.manual_seed(1 + rank)
    for step in range(10**9 if "nan" in sys.argv else 12):
        loss = engine(torch.randn(4, 8).to(net[0].weight.dtype)).float().square().mean()
        engine.backward(loss)  # trains
        if "nan" in sys.argv and step == 7:  # DeepSpeed would drop a NaN gradient by itself
            engine.optimizer.param_groups[0]["lr"] = torch.inf
        engine.step()
        if step % 2:
            engine.save_checkpoint("saved", "last")
    open(f"loss{rank}", "w").write(str(loss.item()))
    os._exit(0)  # in finalising, gloo's thread now and then aborts a rank under torchrun
"""
ON_CPU = {"DS_ACCELERATOR": "cpu"}


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeeds_zero_trains_as_under_torchrun(lab, stage):
    words = ["--nproc-per-node", 2, lab.write(ZERO), stage]
    theirs = lab.run("--standalone", *words, launcher=[TORCHRUN], env=ON_CPU)
    assert theirs.code == 0, theirs.err
    loss = lab.read("loss0")
    job = lab.start(*words, env=ON_CPU).expect("ok")
    assert lab.read("loss0") == loss and not job.report["findings"]
    assert [rank["updates"] for rank in job.report["ranks"]] == [12, 12]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_nan_under_deepspeeds_zero_leaves_a_finite_checkpoint(lab, stage):
    job = lab.start("--nproc", 2, "--nan-patience", 10, lab.write(ZERO), stage, "nan", env=ON_CPU)
    job.expect("nan", None, "a resume might pick it", "is kept as")  # each rank saves its shard, so none is stopped
    files = list(lab.folder.glob("saved/last/before-nan-*.pt.kept"))
    assert len(files) == len(list(lab.folder.glob("saved/last/*.pt")))
    saved = [tensor for path in files for tensor in saved_tensors_in(torch.load(path, weights_only=False))]
    assert len(files) >= 3 and all(tensor.isfinite().all() for tensor in saved)


def test_deepspeeds_loss_is_shown_without_its_scale(lab):
    job = lab.start("--nproc", 2, "--nan-patience", 4, lab.write(ZERO), 2, "fp16", "nan", env=ON_CPU).expect("nan")
    assert 0 < max(job.verdict["facts"]["first_nan"]["losses"]) < 2
