PRAGMA journal_mode = WAL;
CREATE TABLE charges (order_id INTEGER NOT NULL);
-- How many lines of the queue the consumer with no inbox has dealt with.
CREATE TABLE progress AS SELECT 0 AS lines;
