"""Changes folder, gives stdin a file, sends descriptor 1 to a log for a while, and closes stdout at the end."""

import os
import sys
from pathlib import Path

import tqdm

folder = Path(f"rank{os.environ['RANK']}")
folder.mkdir()
os.chdir(folder)
Path("answers.txt").write_text("yes\n")
os.dup2(os.open("answers.txt", os.O_RDONLY), 0)
saved = os.dup(1)
os.dup2(os.open("out.log", os.O_WRONLY | os.O_CREAT, 0o644), 1)
answer = input("go on? ")
os.system("echo from a shell")
os.dup2(saved, 1)
sys.stdout.write(f"{folder} {answer} {tqdm.__name__}\n")
sys.stdout.close()
