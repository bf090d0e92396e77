// A webhook that enters each payment in the ledger once, in order.
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import pg from "pg";

const ACCEPT = `SELECT event FROM json_array_elements($1::json) message,
                commitpost.inbox_accept('ledger', 'ordered', message) event`;
const READY = "SELECT event FROM commitpost.inbox_ready('ledger', 'ordered') event";

interface Row {
  event: { subject: string; data: { amount: number } };
}

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL }).on("error", console.error);

// Commits the inbox's record and the effects together.
async function apply(query: string, ...params: string[]): Promise<void> {
  const db = await pool.connect();
  let committed = false;
  try {
    await db.query("BEGIN");
    for (const { event } of (await db.query<Row>(query, params)).rows) {
      const entry = [event.subject, event.data.amount];
      await db.query("INSERT INTO ledger (order_id, amount) VALUES ($1, $2)", entry);
    }
    await db.query("COMMIT");
    committed = true;
  } finally {
    db.release(!committed); // Closing the connection rolls back.
  }
}

// Parked events that have become ready since.
setInterval(() => void apply(READY).catch(console.error), 1000);

createServer((request, response) => {
  text(request)
    .then((body) => apply(ACCEPT, body))
    .then(() => response.writeHead(204).end()) // Only after the commit.
    .catch((error: unknown) => response.writeHead(500).end(String(error)));
}).listen(Number(process.env.PORT), "127.0.0.1");
