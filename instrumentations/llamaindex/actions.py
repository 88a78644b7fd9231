"""What LlamaIndex does with no tool: it searches an index, and runs the SQL that a model wrote.

A CodeActAgent needs nothing here, since it runs its code through a tool named `execute`.
"""

from typing import Any

from otel_witness.sources.frameworks.hooks import Hooks
from otel_witness.sources.frameworks.original import Original
from otel_witness.sources.frameworks.overrides import through
from otel_witness.sources.frameworks.own_actions import discreetly, retrieval
from otel_witness.sources.python.calls import ToolCall
from otel_witness.sources.python.source import Source

_SOURCE = Source("llamaindex-actions")


def hook_actions(hooks: Hooks) -> None:
    hooks.extra("retrievers", _hook_retrievers)
    hooks.extra("SQL", _hook_sql)


def _hook_retrievers(hooks: Hooks) -> None:
    from llama_index.core.retrievers import BaseRetriever

    for name in "retrieve", "aretrieve":
        hooks.add_to_subclasses(BaseRetriever, name, _retrieve, admits=True)


def _retrieve(original: Original, self: Any, str_or_query_bundle: Any) -> Any:
    query = getattr(str_or_query_bundle, "query_str", str_or_query_bundle)
    return original.inside(retrieval(_SOURCE, self, query), _read_nodes)


def _read_nodes(call: ToolCall, found: Any) -> None:
    """Keep what a model is shown of each node, and not its embedding or the objects behind it."""
    call.result = [
        {"id": one.node_id, "score": one.score, "text": one.get_content(), "metadata": one.metadata}
        for one in found
    ]


def _hook_sql(hooks: Hooks) -> None:
    from llama_index.core import SQLDatabase

    hooks.add_to_subclasses(SQLDatabase, "run_sql", _run_sql, admits=True)


def _run_sql(original: Original, command: str) -> Any:
    call = ToolCall(_SOURCE, "run_sql", {"command": command})
    with discreetly():  # a query engine shows the model a refusal's message
        return original.inside(through(original, call), _read_rows)


def _read_rows(call: ToolCall, result: Any) -> None:
    call.result = result[0]
