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

-- The binlog's times are whole seconds.
-- name: pending
SELECT count(*), timestampdiff(MICROSECOND, min(created_at), utc_timestamp(6)) DIV 1000
FROM commitpost.outbox
WHERE id > $1 AND (delivered_at IS NULL OR $2 = 0) AND created_at >= from_unixtime(CAST($3 AS SIGNED));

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
