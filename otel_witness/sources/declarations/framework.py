"""What a folder in `instrumentations/` says of its framework, without importing that."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

PACKAGE = "otel_witness.instrumentations"


class Framework(NamedTuple):
    name: str
    """Also the name of its extra and, with underscores, of its folder."""
    distribution: str
    trigger: str
    """The module whose import shows that the program uses the framework.

    No module that gets patched may import it, or that one would be met half made.
    """
    versions: str
    other_triggers: tuple[str, ...] = ()
    """The same, for parts that a program may use without the first."""
    packages: tuple[str, ...] = ()
    """The top-level packages that define the classes named below."""
    tool_class: str | None = None
    """The base of the tool objects that its `guard.py` can guard."""
    context_classes: tuple[str, ...] = ()
    """What it hands to a tool to show the run. These are not the call's arguments."""
    injected: tuple[str, ...] = ()
    """Annotations of the parameters that it fills with plain data. Nor are those."""
    control_flow: Mapping[str, str] = {}
    """The exceptions by which it pauses, cancels or hands off, each with its outcome."""
    handoff_tools: Mapping[str, str] = {}
    """Its built-in tools that pass control on, each with the argument that names the target."""
    delegation_tools: Mapping[str, str] = {}
    """The same, for tools that run the target and then return."""
    used_through: tuple[str, ...] = ()
    """For a library that programs import for other ends: the classes, each as "module:Class",
    without an object of which the hooked part cannot be used."""
    is_use: Callable[[Any], bool] = lambda made: True
    """Whether one such object could use it."""
    drops_providers_calls: bool = False
    """It drops what a provider's own tools did, so that only the wire has it."""
    as_provider: str | None = None
    """The name of its own that its spans give in place of the model's provider."""
    no_call_id: str | None = None
    """What its spans give as the id of a call that has none."""
    is_model_sdk: bool = False
    """It calls models, and leaves the loop to the program."""
    is_engine: bool = False
    """It runs the program's workflows or tasks, and knows nothing of agents."""

    @property
    def is_for_agents(self) -> bool:
        """Whether having it says that a program may call tools, which botocore does not."""
        return not self.used_through or (self.is_model_sdk and self.distribution != "botocore")

    @property
    def folder(self) -> str:
        return self.name.replace("-", "_")

    @property
    def entry_point(self) -> str:
        return f"witness_{self.folder}"

    @property
    def module(self) -> str:
        return f"{PACKAGE}.{self.folder}.hooks"
