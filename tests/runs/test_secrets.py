"""What the script was given, or holds, is in nothing that we store or send."""

import ast
import json
import shlex

import pytest

from ddplaunch.masking import is_secret_name, mask_command, mask_text, secret_values
from ddplaunch.probe.postmortem.last_words import text_of

pytestmark = pytest.mark.fast


def test_names():
    secret = """
        --api-key --api_key --apiKey --APIKEY --hf-token --hftoken --token --key --wandb-key --use_auth_token --db-pass
        --password --password2 PGPASSWORD --client-secret AWS_SECRET_ACCESS_KEY --access-key-id --api-key-openai
        wandb.api_key --slack-webhook --github-pat --auth --api-keys
    """
    harmless = """
        --max-tokens --max-token --max_new_tokens --tokenizer --key-dim --token-budget --eos-token --pad_token --keys
        --pad-token-id --sort-key data.text_key --monkey --num-key-value-heads --password-file --api-key-env --bypass
        --two-pass --author --patience --keyword TOKENIZERS_PARALLELISM SSH_AUTH_SOCK NCCL_IB_PKEY
    """
    assert [name for name in secret.split() if not is_secret_name(name)] == []
    assert [name for name in harmless.split() if is_secret_name(name)] == []


@pytest.mark.parametrize(
    "command",
    [
        "t.py --api-key § --lr 3 --api_key=§ -token § --max-tokens 512 --tokenizer gpt2 --key-dim 64",
        "t.py wandb.api_key=§ +hub.token=§ ++db.password=§ lr=3 WANDB.API_KEY § SOLVER.LR 3",
        "t.py --use-auth-token --lr 3 --use_auth_token True --api-keys § § --lr 3 --token",
        "t.py --db postgres://me:§@host:5432/db --repo https://§@host/x --data 'https://host:80/a@b?n=1&token=§&m=2'",
        "t.py --cache redis://:§@host --repo https://x-access-token:§@host/x ssh://git@host/x",
        "--restart-args '--resume last.pt --hf-token § --lr 3' --restart-args=--token=§ t.py",
        "--restart-args '--token=§ --lr 3' --restart-args 'a=1 wandb.key=§ b=2' --restart-args=\"--password '§' -x\" t.py",
        "--rdzv-conf timeout=5,password=§,is_host=1 --rdzv-conf=token=§,timeout=5 --nccl NET_TOKEN=§ t.py",
        "--notify § --notify=§ --nproc 2 get_token.py data",
        """t.py --config '{"lr": 3, "api_key": "§"}' 'hub={token:§}' --header 'Authorization: Bearer §'""",
    ],
)
@pytest.mark.parametrize("secret", ["sk-1aB_x", "-Zq9=", "pa$$,word"])
def test_commands(command, secret):
    assert mask_command(shlex.split(command.replace("§", secret))) == shlex.split(command.replace("§", "***"))


def test_a_value_goes_whole():
    words = [
        "--password",
        "a b",
        "--password=a b,c=d",
        "db.password=a b",
        "x://me:a@b/c@host",
        "--notify=curl --data x y",
    ]
    assert mask_command(words) == [
        "--password",
        "***",
        "--password=***",
        "db.password=***",
        "x://me:***@host",
        "--notify=***",
    ]


def test_text_loses_known_values_and_keeps_its_code():
    words = ["--api-key", "sk-123456", "--field-key", "input_ids", "--token", "1"]
    secrets = secret_values(words, {"HF_TOKEN": "hf_abcdef", "PWD": "/home/me", "USER": "somebody"})
    assert sorted(secrets) == ["hf_abcdef", "sk-123456"]
    assert (
        mask_text("login(token=token): sk-123456 at x://me:pw@host", secrets)
        == "login(token=token): *** at x://me:***@host"
    )


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("print('loss', loss, f'{loss:.1f}', 'in {}'.format(step))", "loss 0.25 0.2 in 7"),
        ("print('with', token)", None),
        ("print(f'{token!r} {settings}', raw)", None),
        ("print('%s' % token, '{t}'.format(t=token))", None),
        ("print(f'{1:{token}}')", None),
        ("print(step, token)", "print(step, token)  # step = 7"),
    ],
)
def test_a_muted_print_is_filled_in_with_numbers_only(source, text):
    variables = {"loss": 0.25, "step": 7, "token": "hush", "raw": b"hush", "settings": {"hush": 1}}
    assert text_of(ast.parse(source).body[0].value, source, variables) == (text or source)


def test_the_script_gets_its_secrets_and_nothing_keeps_them(lab):
    code = """
        import builtins
        held = open("held").read()
        scores = {held: float("nan"), "loss": float("nan")}
        print(sys.argv[1:], os.environ["HF_TOKEN"])
        builtins.print = lambda *_, **__: None
        print("logging in with", held)
        sys.exit(f"refused: {sys.argv[2]}")
    """
    (lab.folder / "held").write_text("HUSH-held")
    flags = ["--max-restarts", 1, "--restart-args", "--hf-token HUSH-again", "--event-log-handler", "console"]
    flags += ["--notify", "sh -c 'cat >> notified; echo $0; exit 1' HUSH-hook", "--debug-log", "debug.log"]
    script = lab.write(code, preamble="import os, sys\n")
    job = lab.start(*flags, script, "--api-key", "HUSH-given", "--max-tokens", 512, env={"HF_TOKEN": "HUSH-variable"})
    job.expect("crash", [0], 'print("logging in with", held)', "scores['loss'] = nan", "refused: ***", code=1)
    assert all(f"HUSH-{suffix}" in job.out for suffix in ("given", "again", "variable"))
    assert job.report["command"][-4:] == ["--api-key", "***", "--max-tokens", "512"]
    files = [path for path in (lab.folder / "state").rglob("*") if path.is_file()]
    files += [lab.folder / name for name in ("job0.json", "notified", "debug.log")]
    assert [path for path in files if b"HUSH" in path.read_bytes()] == []
    assert "HUSH" not in lab.run("--dry-run", script, "--api-key", "HUSH-given").out

    for path in (path for path in files if path.name in ("run.json", "report.json")):  # as earlier releases left them
        path.write_text(json.dumps(json.loads(path.read_text()) | {"command": ["ddplaunch", "t.py", "--token=HUSH"]}))
    for command in (["ps"], ["report"], ["report", "--json"]):
        assert "--token=***" in lab.run(*command).out
