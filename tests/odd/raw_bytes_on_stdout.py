"""Writes carriage returns, colours, a NUL and empty lines to stdout, beside a progress bar."""

# ranks: 1
import sys

from tqdm import tqdm

for step in tqdm(range(2)):
    sys.stdout.write(f"step {step} 10%\rstep {step} 100%\n")
for line in ["\x1b[32mgreen\x1b[0m\n", "a\0b\n", "\n", "dos\r\n", "same\n", "same\n", "x" * 70_000 + "\n"]:
    sys.stdout.write(line)
