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
