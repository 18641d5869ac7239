import sys

from hpu_mm.cli import main

sys.exit(main())
