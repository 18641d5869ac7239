"""This module holds the loads of `benchmarks.speculation`. A load is a list of batches that run in turn."""

from itertools import product
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from hpu_mm import SamplingParams
from hpu_mm.sampling_params import StructuredOutputsParams

Batch = list[tuple[list[dict[str, Any]], SamplingParams]]

RECEIPTS = [
    ("CORNER BAKERY", "Lisbon", "2024-03-18", "12.40 EUR", "card"),
    ("HILLTOP HARDWARE", "Denver", "2023-11-02", "87.15 USD", "cash"),
    ("RIVER BOOKS", "Leeds", "2025-06-27", "23.99 GBP", "card"),
]
FIELDS = {
    "store_name": {"type": "string", "maxLength": 40},
    "city": {"type": "string", "maxLength": 40},
    "total_amount": {"type": "number"},
    "currency": {"enum": ["EUR", "USD", "GBP"]},
    "payment_method": {"enum": ["card", "cash"]},
}
TEXTS = [
    "The libary will be closed on Monday for repairs to the roof. Books that are due on that day can be "
    "returned on Tuesday without a fine. The reading room on the second floor will stay closed untill the "
    "end of the month, and visiters who need a desk should ask at the front counter.",
    "Thank you for your order. We have recieved your payment, and the parcel will leave our warehouse "
    "tomorow morning. Delivery usually takes three to five working days. If nobody is at home, the driver "
    "will leave a card with the adress of the nearest post office.",
    "Bees collect nectar from flowers and carry it back to the hive, where other workers pass it from mouth "
    "to mouth. They then spread it in the cells of the comb and fan it with thier wings, so that most of the "
    "water evaporates. When the honey is thick enuogh, they seal each cell with a thin layer of wax.",
]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for sleeping better.",
    "Write a short email that asks a colleague to move a meeting to Friday.",
    "A train travels 120 km in 1.5 hours. What is its average speed? Explain each step.",
    "Tell me a short story about a lighthouse.",
]
TOPICS = ["volcanoes", "vaccines", "inflation", "chess", "rainbows", "compilers", "tides", "bread"]
TASKS = [
    ["Explain {} to a child.", "What is the history of {}?", "Write a poem about {}.", "Why study {}?"],
    ["List some facts about {}.", "Write a story about {}.", "Describe {} in detail.", "Quiz me on {}."],
]


def forms() -> list[Batch]:
    """Returns requests to fill in a form of five fields from the picture of a receipt."""
    schema = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
    params = _greedy(128, structured_outputs=StructuredOutputsParams(json=schema))
    question = {"type": "text", "text": "Read this receipt, and fill in the form as JSON."}
    pictures = [{"type": "image_pil", "image_pil": _receipt(*receipt)} for receipt in RECEIPTS]
    return [[(_chat([picture, question]), params)] for picture in pictures]


def rewrites() -> list[Batch]:
    """Returns requests to correct the spelling of a paragraph."""
    task = "Correct the spelling mistakes in this text, and reply with the whole corrected text.\n\n"
    return [[(_chat(task + text), _greedy(128))] for text in TEXTS]


def chats() -> list[Batch]:
    """Returns open questions, whose answers are not in their prompts."""
    return [[(_chat(question), _greedy(96))] for question in QUESTIONS]


def full_batches() -> list[Batch]:
    """Returns two batches of 32 open questions, which is the default of `max_num_seqs`."""
    params = _greedy(64, ignore_eos=True)
    return [[(_chat(task.format(x)), params) for task, x in product(tasks, TOPICS)] for tasks in TASKS]


def shortened(params: SamplingParams) -> SamplingParams:
    """Returns a copy of the parameters that allows only a few tokens."""
    params = params.clone()
    params.max_tokens = 4
    return params


def _greedy(max_tokens: int, **options: Any) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def _chat(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def _receipt(store: str, city: str, date: str, total: str, payment: str) -> Image.Image:
    picture = Image.new("RGB", (1024, 256), "white")
    text = f"{store}\n{city}, {date}\nTotal: {total}\nPaid by {payment}"
    ImageDraw.Draw(picture).text((40, 16), text, "black", ImageFont.load_default(48), spacing=10)
    return picture
