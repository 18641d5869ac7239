"""Runs a streamed tool loop in the OpenAI Agents SDK, and prints what happened as JSON.

The arguments are the server's URL, its key, and "responses" or "chat". A small model chooses its tools
badly, so each turn's `tool_choice` names one. The model writes the arguments and the final answer.
"""

import asyncio
import json
import sys
from typing import Literal

import agents
from openai import AsyncOpenAI
from pydantic import BaseModel

url, key, api = sys.argv[1:]
agents.set_tracing_disabled(True)
ran = []


@agents.function_tool
def find_order(customer: Literal["Acme", "Globex"]) -> str:
    """Finds a customer's open order."""
    ran.append(["find_order", customer])
    return "The open order is for bolts."


@agents.function_tool
def count_stock(product: Literal["nuts", "bolts"]) -> str:
    """Counts a product's stock."""
    ran.append(["count_stock", product])
    return f"There are 731 {product} in stock."


@agents.function_tool
def ship(product: Literal["nuts", "bolts"]) -> str:
    """Ships a product."""
    ran.append(["ship", product])
    return "Shipped."


def pretend_to_run(request):
    ran.append(["shell", request.data.action.commands])
    return "orders.txt"


class Stock(BaseModel):
    number_in_stock: int


class NextTool(agents.AgentHooks):
    async def on_tool_end(self, context, agent, tool, result):
        agent.model_settings.tool_choice = next(choices)


if api == "responses":
    model = agents.OpenAIResponsesModel
    stock = agents.tool_namespace(name="stock", description="The warehouse.", tools=[count_stock])
    tools = [agents.ShellTool(pretend_to_run), find_order, *stock, agents.WebSearchTool()]
    choices = iter(["shell", "find_order", "stock.count_stock", "none"])
else:
    model = agents.OpenAIChatCompletionsModel
    tools = [find_order, ship, count_stock]
    choices = iter(["find_order", "ship", "count_stock", "none"])
agent = agents.Agent(
    name="clerk",
    model=model("m", AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)),
    tools=tools,
    model_settings=agents.ModelSettings(
        temperature=0, max_tokens=80, tool_choice=next(choices), include_usage=True
    ),
    output_type=Stock,
    reset_tool_choice=False,
    hooks=NextTool(),
)


async def main():
    run = agents.Runner.run_streamed(agent, "How much stock is there of what Acme has ordered?")
    events = [event.data.type async for event in run.stream_events() if event.type == "raw_response_event"]
    cached = [response.usage.input_tokens_details.cached_tokens for response in run.raw_responses]
    print(
        json.dumps(
            {"ran": ran, "answer": run.final_output.number_in_stock, "events": events, "cached": cached}
        )
    )


asyncio.run(main())
