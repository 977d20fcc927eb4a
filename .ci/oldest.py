"""Print pip constraints that hold each requirement to the oldest version in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for name, version in re.findall(r"^([\w-]+).*?>=([\d.]+)", "\n".join(requirements), re.M):
        print(f"{name}=={version}")
