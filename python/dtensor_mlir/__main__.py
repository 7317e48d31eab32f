"""`python -m dtensor_mlir`; see docs/exporting.md."""

import sys

from .commands import main

sys.exit(main())
