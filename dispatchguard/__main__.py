import sys

from dispatchguard.cli import main

sys.exit(main())
