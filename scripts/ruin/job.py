"""Each attempt is one round: it trains in a folder of its own, saves, and is ruined or killed as rounds.json says."""

import json
import os
import signal
import threading
from pathlib import Path

import torch
import torch._dynamo  # which an optimizer imports; here the warm start does that once for all rounds
import torch.distributed as dist
from savers import ON_ALL_RANKS, SAVERS

if os.environ["FRAMEWORKS"]:  # at the top, so that the warm start imports them once for all rounds
    import lightning
    from transformers import Trainer, TrainerCallback, TrainingArguments

RANK, NUMBER = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
ROUND = json.loads(Path("rounds.json").read_text())[NUMBER]
STEPS, WIDTH = ROUND["step"] + 12, 384
os.makedirs(f"round{NUMBER}", exist_ok=True)
os.chdir(f"round{NUMBER}")


def note_a_save():
    Path(f"../saved{NUMBER}").touch()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.passes = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 1), 0

    def forward(self, x):
        loss, step = self.last(self.first(x).tanh()).square().mean(), self.passes
        self.passes += 1
        if x.is_cuda:
            torch.cuda._sleep(int(2e7))  # so that the loss arrives late
        if (RANK, step) != (ROUND["rank"], ROUND["step"]):
            return {"loss": loss}
        if ROUND["kill_after"] is not None:
            threading.Timer(ROUND["kill_after"], os.kill, [os.getpid(), signal.SIGKILL]).start()
        if ROUND["ruin"] == "gradient":  # an infinite one, of one parameter, under a finite loss
            loss = loss + (self.last.bias - self.last.bias.detach()).sqrt().sum()
        return {"loss": loss * torch.nan if ROUND["ruin"] == "loss" else loss}


def by_hand(save):
    device = torch.device("cuda", RANK) if os.environ["BACKEND"] == "nccl" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(2, WIDTH).to(device)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
        if step % ROUND["every"] == 0:
            if RANK == 0 or save in ON_ALL_RANKS:
                steps = {name: torch.tensor([float(step)]) for name in ("step", "same_step")}
                save(model.module.state_dict() | steps, step)
            if step == 0:
                dist.all_reduce(torch.zeros(1))
                note_a_save()
    dist.all_reduce(torch.zeros(1))
    dist.destroy_process_group()


def with_trainer():
    class Note(TrainerCallback):
        def on_save(self, *_, **__):
            if RANK == 0:
                note_a_save()

    options = {"save_steps": ROUND["every"], "save_total_limit": 1, "use_cpu": True, "ddp_backend": "gloo"}
    arguments = TrainingArguments(".", max_steps=STEPS, report_to=[], disable_tqdm=True, **options)
    data = [{"x": torch.randn(WIDTH)} for _ in range(64)]
    Trainer(Model(), arguments, train_dataset=data, callbacks=[Note]).train()


def with_lightning():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            if RANK == 0 and self.global_step >= ROUND["every"]:
                note_a_save()
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=ROUND["every"])
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "callbacks": [saving]}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=STEPS, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(64, WIDTH), 2))


if ROUND["saver"] in SAVERS:
    by_hand(SAVERS[ROUND["saver"]][0])
else:
    {"trainer": with_trainer, "lightning": with_lightning}[ROUND["saver"]]()
if ROUND["kill_after"] is not None:
    threading.Event().wait()
if RANK == 0:
    raise SystemExit(1)  # torchrun goes on to the next round only after a failure
