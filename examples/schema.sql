-- The producer's table, and the consumer's. In a real system they are in different databases.
CREATE TABLE orders (id text PRIMARY KEY, paid bigint NOT NULL);
CREATE TABLE ledger (entry bigserial PRIMARY KEY, order_id text NOT NULL, amount bigint NOT NULL);
