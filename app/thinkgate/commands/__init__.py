"""One module for each command. Its `run` takes the parsed arguments and gives the exit status."""
