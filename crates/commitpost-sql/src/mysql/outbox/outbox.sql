-- name: last_id
SELECT coalesce(max(id), 0) FROM commitpost.outbox;

-- A writer holds the lock on its ticket, deleted or not, until its transaction ends.
-- name: outlast_tickets
SELECT count(*) FROM commitpost.tickets WHERE id > $1 AND id <= $2 {for share};

-- name: count_rows
SELECT count(*) FROM commitpost.outbox WHERE id > $1 AND id <= $2;

-- An insert into the outbox has its triggers' tables open from start to end, and the third column
-- counts such statements. Only a table in the server's cache is listed, so it is opened first.
-- name: ticket_users
SELECT now() FROM commitpost.tickets LIMIT 0;
SHOW OPEN TABLES FROM {database} LIKE 'commitpost.tickets';

-- name: table_type
SELECT lower(table_type) FROM information_schema.tables WHERE table_schema = $1 AND table_name = $2;

-- name: record_fence
UPDATE commitpost.outbox_readers SET mode = 'log', settled_id = greatest(settled_id, $3)
WHERE outbox = $1 AND pipeline = $2;

-- The binlog's times are whole seconds.
-- name: pending
SELECT count(*), timestampdiff(MICROSECOND, min(created_at), utc_timestamp(6)) DIV 1000
FROM commitpost.outbox
WHERE id > $1 AND (delivered_at IS NULL OR $2 = 0) AND created_at >= from_unixtime(CAST($3 AS SIGNED));

-- name: tickets
SHOW CREATE TABLE commitpost.tickets;

-- name: first_id
SELECT min(id) FROM commitpost.outbox;

-- name: events_at
SELECT coalesce((SELECT event_id FROM commitpost.outbox WHERE id = $1), ''),
       coalesce((SELECT event_id FROM commitpost.outbox WHERE id = $2), '');

-- name: record_ends
INSERT INTO commitpost.state (scope, name, value) VALUES ($1, $2, $3) ON DUPLICATE KEY UPDATE value = $3;

-- name: fence
SELECT settled_id, (SELECT value FROM commitpost.state WHERE scope = $3 AND name = $2)
FROM commitpost.outbox_readers WHERE outbox = $1 AND pipeline = $2 AND settled_id > 0;

-- name: has_other_events
SELECT EXISTS (SELECT 1 FROM commitpost.outbox WHERE id < $1)
    OR EXISTS (SELECT 1 FROM commitpost.outbox WHERE id = $1 AND event_id <> $2)
    OR EXISTS (SELECT 1 FROM commitpost.outbox WHERE id = $3 AND event_id <> $4);

-- name: is_newer
SELECT created_at >= from_unixtime(CAST($2 AS SIGNED) + 1) FROM commitpost.outbox
WHERE id <= $1 ORDER BY id LIMIT 1;

-- name: forget_fence
UPDATE commitpost.outbox_readers SET settled_id = 0 WHERE outbox = $1 AND pipeline = $2;

-- name: forget_ends
DELETE FROM commitpost.state WHERE scope = $1 AND name = $2;

-- Each needs a right that a reader uses, and touches no row.
-- name: rehearse_reader
INSERT INTO commitpost.outbox_readers (outbox, pipeline, mode, retention)
SELECT outbox, pipeline, mode, retention FROM commitpost.outbox_readers WHERE false;
UPDATE commitpost.outbox_readers SET settled_id = 0 WHERE false;
DELETE FROM commitpost.outbox_readers WHERE false;

-- name: rehearse_archive
SELECT id FROM commitpost.tickets WHERE false {for share};
INSERT INTO commitpost.state (scope, name, value) SELECT scope, name, value FROM commitpost.state WHERE false;
UPDATE commitpost.state SET value = '' WHERE false;
DELETE FROM commitpost.state WHERE false;
DELETE FROM commitpost.outbox WHERE false;
