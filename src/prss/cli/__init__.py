"""The command line. Its modules import torch inside their functions, so that --help is quick."""
