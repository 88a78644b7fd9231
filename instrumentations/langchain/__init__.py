"""LangChain."""

from otel_witness.sources.declarations.framework import Framework

FRAMEWORK = Framework(
    "langchain",
    "langchain-core",
    "langchain_core.tools.base",
    ">=1.2.6",
    other_triggers=(
        "langchain_core.language_models.chat_models",
        "langchain_core.language_models.llms",
    ),
    packages=("langchain", "langchain_core"),
    tool_class="BaseTool",
    context_classes=("BaseCallbackManager", "BaseRunManager", "BaseStore"),
    injected=("InjectedToolArg", "InjectedToolCallId", "RunnableConfig"),
    as_provider="langchain",
)
