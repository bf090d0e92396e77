-- Words in angle brackets are filled in. A measure is two numbers, and the first must not be the lower.

-- name: format
SELECT coalesce(max(version), 0) FROM commitpost.migrations;

-- name: seed
SELECT count(*), 1 FROM <table>;

-- A sequence is read after the statement's snapshot is taken, so writers cannot make it seem behind.
-- name: counter
SELECT <drawn>, <highest>;

-- name: drawn postgres
(SELECT last_value - (NOT is_called)::int FROM <counter>);

-- name: highest
coalesce((SELECT max(id) FROM <table>), 0);

-- name: highest_or_settled postgres
greatest(coalesce((SELECT max(id) FROM commitpost.outbox), 0),
         (SELECT max(settled_id) FROM commitpost.outbox_readers
          WHERE outbox = format('%I.%I', 'commitpost', 'outbox')));

-- name: highest_or_settled mysql
greatest(coalesce((SELECT max(id) FROM commitpost.outbox), 0),
         (SELECT coalesce(max(settled_id), 0) FROM commitpost.outbox_readers
          WHERE outbox = CAST(concat('`', replace(database(), '`', '``'), '`.`commitpost.outbox`') AS BINARY)));

-- name: versions
SELECT 0, count(*)
FROM (SELECT aggregate_type, aggregate_id, aggregate_version FROM commitpost.outbox ORDER BY <end>) o
WHERE o.aggregate_version > coalesce((
    SELECT a.version FROM commitpost.aggregates a
    WHERE a.aggregate_type = o.aggregate_type AND a.aggregate_id = o.aggregate_id), 0);

-- name: versions mysql
SELECT 0, count(*)
FROM (SELECT aggregate_type, aggregate_id, aggregate_version FROM commitpost.outbox ORDER BY <end>) o
LEFT JOIN commitpost.aggregates a
  ON a.aggregate_type = CAST(o.aggregate_type AS BINARY) AND a.aggregate_id = CAST(o.aggregate_id AS BINARY)
WHERE o.aggregate_version > coalesce(a.version, 0);

-- name: unstamped sqlite
SELECT 0, count(*) FROM (SELECT previous_version, delivered_at FROM commitpost.outbox ORDER BY <end>)
WHERE previous_version IS NULL AND delivered_at IS NULL;
