// Records a payment and its event in one transaction. Usage: producer.js ORDER AMOUNT
import pg from "pg";

async function pay(db: pg.Client, order: string, amount: number): Promise<void> {
  await db.query("BEGIN");
  try {
    await db.query(
      `INSERT INTO orders VALUES ($1, $2)
       ON CONFLICT (id) DO UPDATE SET paid = orders.paid + excluded.paid`,
      [order, amount],
    );
    await db.query(
      `INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload)
       VALUES ('order', $1, 'OrderPaid', $2)`,
      [order, JSON.stringify({ amount })],
    );
    await db.query("COMMIT");
  } catch (error) {
    await db.query("ROLLBACK");
    throw error;
  }
}

const [order, amount] = process.argv.slice(2);
if (!order || !amount) throw new Error("give an order and an amount");
const db = new pg.Client({ connectionString: process.env.DATABASE_URL });
await db.connect();
try {
  await pay(db, order, Number(amount));
} finally {
  await db.end();
}
