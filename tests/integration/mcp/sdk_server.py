"""A server on the official SDK whose tool asks the user before it acts."""

from typing import Annotated

from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("shop", log_level="WARNING")


class Answer(BaseModel):
    sure: bool


def confirm() -> Elicit[Answer]:
    return Elicit("Are you sure?", Answer)


@server.tool()
def refund(amount: int, answer: Annotated[Answer, Resolve(confirm)]) -> str:
    return f"refunded {amount}" if answer.sure else "kept"


server.run()
