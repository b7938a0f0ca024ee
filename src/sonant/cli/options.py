"""Options that several commands share."""

from typing import Annotated

from cyclopts import Parameter

Plugins = Annotated[
    tuple[str, ...],
    Parameter(name="--plugin", help="A Python file or entry point with your own components."),
]
Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", help="KEY=VALUE: change one key of the recipe.")
]
Threads = Annotated[int | None, Parameter(help="CPU threads. By default, one for each core.")]
Quiet = Annotated[bool, Parameter(help="Show only warnings and errors.")]
ModelPath = Annotated[str, Parameter(help="A run folder (its best model), or a .sonant file.")]
HeadName = Annotated[str | None, Parameter(help="Decode with this head, not the model's own.")]
Greedy = Annotated[bool, Parameter(help="Search greedily, whatever search the model names.")]
