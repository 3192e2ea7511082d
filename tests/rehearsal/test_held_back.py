"""The real clients of trackers and stores, against a mock in a network namespace that has nothing else."""

import json
import sys

import pytest
from harness import DDP, DDPLAUNCH

pytestmark = pytest.mark.frameworks
# Serves reads, notes every request, and runs the launcher.
MOCK = """
    import http.server, json, subprocess, sys, threading
    requests = []
    class Mock(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append([self.command, self.path])
            self.rfile.read(int(self.headers.get("content-length", 0)))
            status, body = (200, b"real") if "pretrained" in self.path else (404, b"")
            if "runs/get?" in self.path:
                info = {"run_id": "r1", "experiment_id": "7", "lifecycle_stage": "active", "status": "FINISHED",
                        "artifact_uri": "mlflow-artifacts:/7/r1"}
                status, body = 200, json.dumps({"run": {"info": info}}).encode()
            self.send_response(status)
            headers = {"content-length": len(body), "ETag": '"e"', "X-Repo-Commit": "a" * 40}
            headers["Last-Modified"] = self.date_time_string()
            for name, value in (headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)
        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer
        def log_message(self, *_):
            pass
    import fcntl, socket, struct
    fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
    threading.Thread(target=http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Mock).serve_forever, daemon=True).start()
    code = subprocess.call(sys.argv[1:])
    json.dump(requests, open("requests.json", "w"))
    sys.exit(code)
"""
ADDRESS = "http://127.0.0.1:8000"
SERVERS = ["HF_ENDPOINT", "WANDB_BASE_URL", "MLFLOW_TRACKING_URI", "AWS_ENDPOINT_URL", "SWANLAB_API_HOST"]
SERVERS += ["COMET_URL_OVERRIDE", "CLEARML_API_HOST", "CLEARML_WEB_HOST", "CLEARML_FILES_HOST"]
KEYS = ["HF_TOKEN", "WANDB_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "SWANLAB_API_KEY", "COMET_API_KEY"]
KEYS += ["CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY"]
TRAINS = "update(loss_of())\ntorch.save(model.state_dict(), 'toy.pt')\n"


def rehearse(lab, code):
    (lab.folder / "home").mkdir()
    env = dict.fromkeys(SERVERS, ADDRESS) | dict.fromkeys(KEYS, "0" * 40) | {"HOME": str(lab.folder / "home")}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "HF_HUB_DISABLE_XET": "1"}
    launcher = "unshare", "-Urn", sys.executable, lab.write(MOCK, "mock_server.py"), DDPLAUNCH
    job = lab.start("--smoke", "--nproc", 1, lab.write(code, preamble=DDP + TRAINS), launcher=launcher, env=env).wait()
    assert [request for request in json.loads(lab.read("requests.json")) if request[0] not in ("GET", "HEAD")] == []
    return job


CLIENTS = {
    "a W&B run": """
        import wandb
        assert wandb.login(key="1" * 40)
        run = wandb.init(project="p", id="real", resume="must", mode="online", settings=wandb.Settings(mode="online"))
        wandb.config.update({"lr": 1})
        wandb.watch(model)
        wandb.log({"loss": 1.0})
        artifact = wandb.Artifact("model", type="model")
        artifact.add_file("toy.pt")
        run.log_artifact(artifact)
        run.summary["best"] = run.config.lr
        run.finish()
    """,
    "a SwanLab run": """
        import swanlab
        swanlab.login(api_key="1" * 21)
        swanlab.init(project="p", mode="cloud", config={"lr": 1})
        swanlab.log({"loss": 1.0})
        swanlab.finish()
    """,
    "a Comet experiment": """
        import comet_ml
        comet_ml.login()
        for make in (comet_ml.Experiment, lambda: comet_ml.ExistingExperiment(previous_experiment="1" * 32),
                     lambda: comet_ml.start(online=True), lambda: comet_ml.start(experiment_key="1" * 32, mode="get")):
            experiment = make()
            experiment.log_metric("loss", 1.0)
            experiment.log_model("model", "toy.pt")
            experiment.end()
    """,
    "a ClearML task": """
        from clearml import Task
        Task.set_offline(False)
        task = Task.init(project_name="p", task_name="t", output_uri=True)
        task.get_logger().report_scalar("loss", "train", 1.0, 1)
        task.upload_artifact("model", "toy.pt")
        task.close()
    """,
    "an MLflow run, an MLflow model": """
        import mlflow
        mlflow.set_tracking_uri(os.environ["MLFLOW_TRACKING_URI"])
        mlflow.set_experiment("real")
        with mlflow.start_run() as run:
            mlflow.log_params({"lr": 1})
            mlflow.log_metric("loss", 1.0)
            mlflow.log_artifact("toy.pt")
        client = mlflow.MlflowClient()
        assert client.get_run(run.info.run_id).data.metrics == {"loss": 1.0}
        client.create_registered_model("model")
        client.create_model_version("model", run.info.artifact_uri, run.info.run_id)
        client.log_metric("r1", "loss", 1.0)  # a real run
        client.log_artifact("r1", "toy.pt")
        client.set_terminated("r1")
        assert client.create_run("7").info.run_id
    """,
    "uploads to me/model on the Hub": """
        import huggingface_hub as hub, transformers
        hub.login("hf_other")
        assert hub.get_token() == "hf_other"
        assert open(hub.hf_hub_download("them/pretrained", "config.json")).read() == "real"
        assert hub.create_repo("me/model").repo_id == "me/model"
        assert hub.upload_file(path_or_fileobj="toy.pt", path_in_repo="toy.pt", repo_id="me/model").commit_url
        assert hub.HfApi().upload_folder(repo_id="me/model", folder_path=".", run_as_future=True).result().oid
        hub.create_tag("me/model", tag="v1")
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
        transformers.GPT2Model(config).push_to_hub("me/model")
    """,
    "s3://b/best.pt, s3://b/large, s3://b/old.pt": """
        import boto3, io
        s3 = boto3.client("s3")
        assert s3.get_object(Bucket="b", Key="pretrained")["Body"].read() == b"real"
        s3.upload_file("toy.pt", "b", "best.pt")
        s3.upload_fileobj(io.BytesIO(bytes(20 << 20)), "b", "large")
        boto3.resource("s3").Object("b", "old.pt").delete()
    """,
    "s3://b/best.pt, s3://b/put.pt, s3://b/moved.pt, s3://b/pretrained": """
        import fsspec
        with fsspec.open("s3://b/best.pt", "wb") as file:
            torch.save(model.state_dict(), file)
        with fsspec.open("s3://b/best.pt") as file:
            model.load_state_dict(torch.load(file))
        store = fsspec.filesystem("s3")
        store.makedirs("b/runs", exist_ok=True)
        store.put("toy.pt", "s3://b/put.pt")
        store.mv("b/put.pt", "b/moved.pt")
        store.get("b/moved.pt", "back.pt")
        assert store.exists("b/moved.pt") and torch.load("back.pt")
        store.rm("b/pretrained")
        assert store.cat("b/pretrained") == b"real"
    """,
}


@pytest.mark.parametrize("held_back", CLIENTS)
def test_no_write_arrives_and_the_calls_work(lab, held_back):
    job = rehearse(lab, CLIENTS[held_back]).expect("ok", None, f"Held back, as in every rehearsal: {held_back}.")
    assert job.report["rehearsal"]["left"] == []


def test_reading_an_upload_back_is_not_the_scripts_crash(lab):
    script = """
        import boto3
        s3 = boto3.client("s3")
        s3.upload_file("toy.pt", "b", "best.pt")
        s3.head_object(Bucket="b", Key="best.pt")
    """
    rehearse(lab, script).expect("stopped", [0], "read back s3://b/best.pt", lab.line("head_object"), code=73)


def test_a_python_that_the_script_starts_sends_nothing_either(lab):
    child = """
        import sys
        if sys.argv[1] == "hub":
            import huggingface_hub
            huggingface_hub.upload_file(path_or_fileobj="toy.pt", path_in_repo="toy.pt", repo_id="me/model")
        else:
            import boto3
            boto3.client("s3").upload_file("toy.pt", "b", sys.argv[1])
    """
    lab.write(child, "upload.py")
    script = """
        import subprocess, sys
        subprocess.run([sys.executable, "upload.py", "hub"], check=True)
        subprocess.run([sys.executable, "upload.py", "1"], env={**os.environ, "PYTHONPATH": "src"}, check=True)
        os.environ["PYTHONPATH"] = "src"
        assert os.system(f"{sys.executable} upload.py 2") == 0
    """
    rehearse(lab, script).expect("ok", None, "uploads to me/model on the Hub, s3://b/1, s3://b/2.")
