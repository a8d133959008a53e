import sys

from tfless.cli import main

sys.exit(main())
