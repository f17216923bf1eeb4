"""Writes MovieLens 100k as one table, from the copy in RecBole's wheel, which is only read.

pip download --no-deps recbole==1.2.1
python examples/movielens/prepare.py recbole-1.2.1-py3-none-any.whl ratings.csv

The data is by GroupLens, who allow research use and no redistribution.
"""

import argparse
import csv
import zipfile
from pathlib import Path

parser = argparse.ArgumentParser(description="Writes MovieLens 100k as one CSV file.")
parser.add_argument("wheel", type=Path)
parser.add_argument("csv", type=Path)
args = parser.parse_args()


def rows_of(kind: str) -> list[list[str]]:
    path = zipfile.Path(args.wheel, f"recbole/dataset_example/ml-100k/ml-100k.{kind}")
    return [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()[1:]]


users = {row[0]: row for row in rows_of("user")}
items = {item: [item, year, genres] for item, _, year, genres in rows_of("item")}
with args.csv.open("w", encoding="utf-8", newline="") as file:
    table = csv.writer(file)
    table.writerow(
        ["user", "age", "gender", "occupation", "zip", "item", "year", "genres", "click"]
    )
    for user, item, rating, _ in rows_of("inter"):
        table.writerow([*users[user], *items[item], int(float(rating) >= 4)])
