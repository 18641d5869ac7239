"""`python -m tests.support.checkpoints FOLDER` builds every small checkpoint in that folder."""

import sys
from pathlib import Path

from tests.support.checkpoints import BUILDERS, build

for name in BUILDERS:
    print(build(name, Path(sys.argv[1], name)))
