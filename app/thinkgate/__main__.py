"""Lets `python -m thinkgate` run the command.

The import is absolute, because the child process that checks schemas loads this file by its path, outside its package.
"""

from thinkgate.cli import main

if __name__ == "__main__":
    main()
