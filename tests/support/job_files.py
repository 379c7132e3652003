"""The job files of docs/clusters.md, and a project in which to run them."""

import json
import re
import shutil
import signal

from support import CHECKOUT, TRIALS
from support.disturbances import Scene

PAGE = (CHECKOUT / "docs" / "clusters.md").read_text()
FILES = dict(re.findall(r'title="(.+)"\n((?:.*\n)*?)```', PAGE))
WARNING = signal.Signals["SIG" + re.search(r"--signal=B:(\w+)@", FILES["train.sbatch"])[1]]


class Project(Scene):
    """A user's folder, with a trial that obeys cues, its config and the Slurm script."""

    def __init__(self, path):
        super().__init__(path)
        self.path, self.runs = path, path / "runs"
        for name in ("noisy.py", "cued.py"):
            shutil.copy(TRIALS / name, path)
        (path / "config.yaml").write_text(json.dumps(self.config().to_dict()))
        (path / "train.sbatch").write_text(FILES["train.sbatch"])
