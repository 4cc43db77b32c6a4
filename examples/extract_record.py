"""Reads a typed record from a photo of a receipt.

python examples/extract_record.py receipt.jpg
"""

import argparse
import datetime
from decimal import Decimal

from pydantic import BaseModel, Field

import sgl_lang as sgl


class Item(BaseModel):
    name: str = Field(max_length=40)
    price: Decimal = Field(max_digits=8, decimal_places=2)


class Receipt(BaseModel):
    shop: str = Field(max_length=40)
    date: datetime.date
    items: list[Item] = Field(max_length=20)  # with limits, a model that rambles must still end
    total: Decimal = Field(max_digits=8, decimal_places=2)


@sgl.function
def read_receipt(s: sgl.ProgramState, photo: str) -> None:
    s += sgl.user(sgl.image(photo) + "Give this receipt's shop, date, items and total as JSON.")
    s += sgl.assistant(sgl.gen("receipt", schema=Receipt))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", help="a path or a URL")
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    args = parser.parse_args()
    receipt: Receipt = read_receipt.run(args.photo, temperature=0, backend=sgl.RuntimeEndpoint(args.url))["receipt"]
    print(receipt.model_dump_json(indent=2))
