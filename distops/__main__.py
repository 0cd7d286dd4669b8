"""`python -m distops`, the same as the `distops` command."""

import sys

from distops.cli import main

sys.exit(main())
