"""The subcommands, grouped by the model that they serve.

Each imports the library inside its function, so that `--help` stays fast. The parameters in its docstring are its help.
"""
