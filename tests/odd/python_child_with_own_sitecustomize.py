"""Starts Python children that need their own sitecustomize, before or after the inherited PYTHONPATH."""

# ranks: 1
import os
import subprocess
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "sitecustomize.py").write_text("import sys\nsys.site_name = 'lab'\n")
    inherited = os.environ.get("PYTHONPATH", "")
    for parts in ([folder, inherited], [inherited, folder]):
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, parts))}
        code = "import sys; print(getattr(sys, 'site_name', None)); sys.exit(5)"
        child = subprocess.run([sys.executable, "-c", code], env=variables, stdout=subprocess.PIPE, text=True)
        sys.stdout.write(f"{child.returncode} {child.stdout}")
