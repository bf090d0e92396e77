"""Records a payment and its event in one transaction. Usage: producer.py ORDER AMOUNT"""

import os
import sys

import psycopg
from psycopg.types.json import Json


def pay(db: psycopg.Connection, order: str, amount: int) -> None:
    with db.transaction():
        db.execute(
            "INSERT INTO orders VALUES (%s, %s)"
            " ON CONFLICT (id) DO UPDATE SET paid = orders.paid + excluded.paid",
            (order, amount),
        )
        db.execute(
            "INSERT INTO commitpost.outbox"
            " (aggregate_type, aggregate_id, event_type, payload)"
            " VALUES ('order', %s, 'OrderPaid', %s)",
            (order, Json({"amount": amount})),
        )


if __name__ == "__main__":
    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
        pay(connection, sys.argv[1], int(sys.argv[2]))
