"""A webhook that enters each payment in the ledger once, in order."""

import os
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg

ACCEPT = """SELECT event FROM json_array_elements(%s::json) message,
            commitpost.inbox_accept('ledger', 'ordered', message) event"""
READY = "SELECT * FROM commitpost.inbox_ready('ledger', 'ordered')"

db = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)


def apply(query: str, *params: str) -> None:
    """Commits the inbox's record and the effects together."""
    with db.transaction():
        for (event,) in db.execute(query, params).fetchall():
            db.execute(
                "INSERT INTO ledger (order_id, amount) VALUES (%s, %s)",
                (event["subject"], event["data"]["amount"]),
            )


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            apply(ACCEPT, self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)  # Only after the commit.
            self.end_headers()
        except (psycopg.DatabaseError, LookupError) as error:
            self.send_error(500, explain=repr(error))


server = HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Webhook)
server.timeout = 1
while True:
    server.handle_request()
    apply(READY)  # Parked events that have become ready since.
