"""The subcommands of `repertory`, one a module.

A module's `add_parser(subparsers)` adds its parser and sets `handler` as a default: a function
that takes the parsed arguments and returns an exit status or None. Every command's module is
imported on every start, so it imports heavy things inside its handler.
"""
