"""Runs a streamed tool loop in Pydantic AI, and prints what happened as JSON.

The arguments are the server's URL, its key, and "messages" or "chat". A small model chooses its tools
badly, so each turn's `tool_choice` names one. The model writes the arguments and the final answer.
"""

import asyncio
import json
import sys
from typing import Literal

from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, capabilities
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, key, api = sys.argv[1:]
Agent.instrument_all(False)
ran = []


def find_order(customer: Literal["Acme", "Globex"]) -> str:
    """Finds a customer's open order."""
    ran.append(["find_order", customer])
    return "The open order is for bolts."


def ship(product: Literal["nuts", "bolts"]) -> str:
    """Ships a product."""
    ran.append(["ship", product])
    return "Shipped."


def count_stock(product: Literal["nuts", "bolts"]) -> str:
    """Counts a product's stock."""
    ran.append(["count_stock", product])
    return f"There are 731 {product} in stock."


class Stock(BaseModel):
    number_in_stock: int


class NextTool(capabilities.AbstractCapability):
    def get_model_settings(self):
        choices = ["find_order", "ship", "count_stock", "final_result"]
        return lambda context: {"tool_choice": [choices[len(ran)]]}


if api == "messages":
    # With a newer version in this header, the library sends no temperature.
    version = {"anthropic-version": "2023-06-01"}
    client = AsyncAnthropic(base_url=url, api_key=key, max_retries=0, default_headers=version)
    model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client))
else:
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
agent = Agent(
    model,
    tools=[find_order, ship, count_stock],
    output_type=Stock,
    model_settings={"max_tokens": 80, "temperature": 0},
    capabilities=[NextTool()],
)


async def main():
    async with agent.run_stream_events("How much stock is there of what Acme has ordered?") as stream:
        events = [event async for event in stream]
    result = events[-1].result
    cached = [x.usage.cache_read_tokens for x in result.all_messages() if x.kind == "response"]
    kinds = [event.event_kind for event in events]
    print(
        json.dumps({"ran": ran, "answer": result.output.number_in_stock, "events": kinds, "cached": cached})
    )


asyncio.run(main())
