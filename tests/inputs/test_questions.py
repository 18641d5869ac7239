from pydantic import BaseModel, Field

from hpu_mm.inputs.questions import with_descriptions


class Item(BaseModel):
    price: float = Field(description="The price in €,\n  without tax.")
    parts: list["Item"] = []


class Invoice(BaseModel):
    """An invoice."""

    number: str
    due: str | None = Field(description='The "due by" date.')
    description: str = Field(description="What was sold.")
    items: list[Item]


def test_a_pydantic_schemas_descriptions_follow_the_prompt():
    assert with_descriptions("Read it.", Invoice.model_json_schema()).splitlines() == [
        "Read it.",
        "",
        "An invoice.",
        "Answer in JSON, with these fields:",
        "- number",
        '- due: The "due by" date.',
        "- description: What was sold.",
        "- items",
        "- items[].price: The price in €, without tax.",
        "- items[].parts",
    ]


def test_a_schema_without_descriptions_leaves_the_prompt_and_so_the_stored_rows_alone():
    schema = {"properties": {"description": {"type": "string"}, "a": {"$ref": "#"}, "b": {"$ref": "#/none"}}}
    assert with_descriptions("Read it.", schema) == with_descriptions("Read it.", None) == "Read it."
